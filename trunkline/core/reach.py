"""How far a JSON Schema can lead the validator: by references, and by evaluating again."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from math import inf
from typing import Any
from urllib.parse import unquote

# The validator follows references on the machine's stack, with no limit of its own. These bound
# the subschemas that apply to one value: one inside another, and in all.
MAX_CHAIN, MAX_APPLIED = 32, 25_000
MAX_MEANINGS = 8  # Of one reference.

SAME_VALUE = ("allOf", "anyOf", "oneOf", "if", "then", "else")
_SAME_VALUE_BY_NAME = ("dependentSchemas", "dependencies")
_REFERS = ("$ref", "$dynamicRef", "$recursiveRef")
_BAD_ESCAPE = re.compile("~(?![01])")  # Resolvers differ on it.

Part = dict[str, Any]


def objects(value: Any) -> Iterator[Part]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def under(schema: Part, keys: tuple[str, ...]) -> Iterator[Any]:
    for key in keys:
        if key in schema:
            yield from schema[key] if isinstance(schema[key], list) else [schema[key]]


def resolve(root: Any, reference: Any) -> Any:
    """What a JSON pointer refers to, or None."""
    if isinstance(reference, str) and (pointer := unquote(reference))[:2] in ("#", "#/"):
        with suppress(LookupError, TypeError, ValueError):
            for step in pointer.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                root = root[int(key) if isinstance(root, list) else key]
            return root
    return None


class Reach:
    """Raises ValueError if the schema could exhaust the stack, or take very long.

    Where a reference could mean several parts, it is taken to mean them all.
    """

    def __init__(self, root: Part, *, draft4: bool) -> None:
        parts = list(objects(root))
        draft4 = draft4 or any("draft-04" in str(part.get("$schema")) for part in parts)
        self._id_keys = ("$id", "id") if draft4 else ("$id",)
        self._anchored: dict[str, list[Part]] = defaultdict(list)
        self._bases = [root]
        self._scopes: dict[int, tuple[Part, ...]] = {}  # Of each part that refers: its own bases.
        self._index(root)
        self._measured: dict[int, tuple[int, int]] = {}
        widest = max(self._measure(part)[1] for part in parts)
        self.refers = bool(self._scopes)
        # About the most subschemas that one value of the arguments can meet.
        self.effort = widest + sum(1 for part in parts for _ in under(part, SAME_VALUE))
        # For so many levels of the arguments, that may double with each.
        self.doublings = sum(map(_evaluates_again, parts))

    @cached_property
    def weight(self) -> float:
        """The number of subschemas, with references written out."""
        try:
            return self._weigh(self._bases[0], {})
        except RecursionError:
            return inf

    def _index(self, root: Part) -> None:
        waiting: list[tuple[Any, tuple[Part, ...]]] = [(root, (root,))]
        while waiting:
            part, scope = waiting.pop()
            if isinstance(part, list):
                waiting += [(item, scope) for item in part]
            elif isinstance(part, dict):
                ids = [name.partition("#") for name in _texts(part, self._id_keys)]
                if part is not root and any(base for base, _, _ in ids):
                    self._bases.append(part)
                    scope = *scope[:MAX_MEANINGS], part
                anchors = _texts(part, ("$anchor", "$dynamicAnchor")) + [last for *_, last in ids]
                for anchor in filter(None, anchors):
                    self._anchored[f"#{anchor}"].append(part)
                if _texts(part, _REFERS):
                    self._scopes[id(part)] = scope
                waiting += [(item, scope) for item in part.values()]

    def _targets(self, part: Part) -> Iterator[Any]:
        for reference in _texts(part, _REFERS):
            document, _, fragment = reference.partition("#")
            name = unquote(f"#{fragment}")
            anchored = self._anchored.get(name, ())
            bases = self._bases if document or "$recursiveRef" in part else self._scopes[id(part)]
            if _BAD_ESCAPE.search(name) or len(anchored) + len(bases) > MAX_MEANINGS:
                raise ValueError(f"its schema's reference {reference[:80]!r} is ambiguous")
            yield from anchored
            yield from (resolve(base, f"#{fragment}") for base in bases)

    def _measure(self, part: Part, above: int = 0) -> tuple[int, int]:
        """The longest chain of subschemas that it applies to its own value, and their number."""
        chain, applied = self._measured.get(id(part), (1, 1))
        if id(part) not in self._measured and above < MAX_CHAIN:
            for inner in self._applies(part):
                if isinstance(inner, dict):
                    longest, count = self._measure(inner, above + 1)
                    chain, applied = max(chain, longest + 1), applied + count
            applied *= 3 if _evaluates_again(part) else 1
            if applied > MAX_APPLIED:
                raise ValueError(f"its schema applies over {MAX_APPLIED} subschemas to one value")
            self._measured[id(part)] = chain, applied
        if above + chain > MAX_CHAIN:
            raise ValueError(f"its schema goes in a circle, or over {MAX_CHAIN} deep, on one value")
        return chain, applied

    def _applies(self, part: Part) -> Iterator[Any]:
        yield from under(part, (*SAME_VALUE, "not"))
        for table in under(part, _SAME_VALUE_BY_NAME):
            yield from table.values() if isinstance(table, dict) else ()
        yield from self._targets(part)

    def _weigh(self, schema: Any, known: dict[int, float]) -> float:
        if id(schema) not in known:
            known[id(schema)] = inf  # What a cycle finds.
            total = 0.0
            for part in objects(schema):
                total += 1 + sum(self._weigh(target, known) for target in self._targets(part))
            known[id(schema)] = total
        return known[id(schema)]


def _evaluates_again(part: Part) -> bool:
    """Whether it takes further passes over its subschemas, to see what they leave uncovered."""
    asks = "unevaluatedProperties" in part or "unevaluatedItems" in part
    return asks and not part.keys().isdisjoint(
        (*SAME_VALUE, *_SAME_VALUE_BY_NAME, *_REFERS, "contains")
    )


def _texts(part: Part, keys: tuple[str, ...]) -> list[str]:
    return [part[key] for key in keys if key in part and isinstance(part[key], str)]

"""Where the references in a JSON Schema lead."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

# The validator follows references on the machine's stack, with no limit of its own. These bound
# the subschemas that apply to one value: one inside another, and in all.
MAX_CHAIN, MAX_APPLIED = 32, 25_000
MAX_MEANINGS = 32  # Of one reference.

SAME_VALUE = ("allOf", "anyOf", "oneOf", "if", "then", "else")
_SAME_VALUE_BY_NAME = ("dependentSchemas", "dependencies")
_REFERS = ("$ref", "$dynamicRef", "$recursiveRef")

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
        inner = schema.get(key, [])
        yield from inner if isinstance(inner, list) else [inner]


def resolve(root: Any, reference: Any) -> Any:
    """What a JSON pointer refers to, or None."""
    if isinstance(reference, str) and (pointer := unquote(reference))[:2] in ("#", "#/"):
        with suppress(LookupError, TypeError, ValueError):
            for step in pointer.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                root = root[int(key) if isinstance(root, list) else key]
            return root
    return None


class References:
    """Where a reference could mean several parts, it is taken to mean them all."""

    def __init__(self, root: Part) -> None:
        self._parts = list(objects(root))
        self.exist = any(_texts(part, _REFERS) for part in self._parts)
        self._bases = [root]  # What a pointer may start from.
        self._anchored: dict[str, list[Part]] = defaultdict(list)
        for part in self._parts:
            ids = [name.partition("#") for name in _texts(part, ("$id", "id"))]
            if part is not root and any(base for base, _, _ in ids):
                self._bases.append(part)
            anchors = _texts(part, ("$anchor", "$dynamicAnchor")) + [last for _, _, last in ids]
            for anchor in filter(None, anchors):
                self._anchored[f"#{anchor}"].append(part)
        self._measured: dict[int, tuple[int, int]] = {}

    def check(self) -> None:
        """Raises ValueError if following them could exhaust the stack, or take very long."""
        if max(map(len, (self._bases, *self._anchored.values()))) > MAX_MEANINGS:
            raise ValueError(f"its schema has references, and more than {MAX_MEANINGS} ids")
        for part in self._parts:
            self._measure(part, 0)

    def _measure(self, part: Part, above: int) -> tuple[int, int]:
        """The longest chain of subschemas that it applies to its own value, and their number."""
        chain, applied = self._measured.get(id(part), (1, 1))
        if id(part) not in self._measured and above < MAX_CHAIN:
            for inner in self._applies(part):
                if isinstance(inner, dict):
                    longest, count = self._measure(inner, above + 1)
                    chain, applied = max(chain, longest + 1), applied + count
            if applied > MAX_APPLIED:
                raise ValueError(f"its schema applies over {MAX_APPLIED} subschemas to one value")
            self._measured[id(part)] = chain, applied
        if above + chain > MAX_CHAIN:
            raise ValueError(f"its schema's references go in a circle, or over {MAX_CHAIN} deep")
        return chain, applied

    def _applies(self, part: Part) -> Iterator[Any]:
        yield from under(part, (*SAME_VALUE, "not"))
        for table in under(part, _SAME_VALUE_BY_NAME):
            yield from table.values() if isinstance(table, dict) else ()
        for reference in _texts(part, _REFERS):
            fragment = "#" + reference.partition("#")[2]
            yield from self._anchored.get(unquote(fragment), ())
            yield from (resolve(base, fragment) for base in self._bases)


def _texts(part: Part, keys: tuple[str, ...]) -> list[str]:
    return [part[key] for key in keys if isinstance(part.get(key), str)]

"""Checks a call's arguments against a device's own schema, which is not to be trusted either."""

from __future__ import annotations

import re
from itertools import islice
from typing import Any

import jsonschema_rs

from trunkline.core import jsonrpc
from trunkline.core.reach import SAME_VALUE, Reach, objects, resolve, under

MAX_PATTERNS = 64  # In one schema.
MAX_PATTERN_SIZE = 2**20  # Compiled.
MAX_NESTING = 64  # Of arguments, where references let the validator follow them down.
MAX_CHECKING = 100_000_000  # The values in the arguments, times the subschemas that each can meet.
MAX_FAULTS = 5  # Named in one error.
# Saying what is wrong walks every branch, so it costs up to the schema's size with its references
# written out, times the size of the arguments. Deciding does not.
MAX_EXPLAINING = 20_000_000

_BACKTRACKS = re.compile(r"\(\?<?[=!]|\\[1-9k]")
_DRAFTS: tuple[Any, ...] = (
    jsonschema_rs.validator_for,
    jsonschema_rs.Draft7Validator,  # Firmware rarely says which draft it means.
    jsonschema_rs.Draft4Validator,
)
_LINEAR = jsonschema_rs.RegexOptions(size_limit=MAX_PATTERN_SIZE)


class Invalid(ValueError):
    """Its text tells the model what to correct."""


class Schema:
    """Fetches nothing, and matches patterns in linear time. Raises ValueError if it is unusable."""

    def __init__(self, encoded: bytes) -> None:
        self.root: dict[str, Any] = jsonrpc.decode(encoded)
        self.unchecked: list[str] = []  # Patterns that only a backtracking engine can match.
        patterned = [part for part in objects(self.root) if isinstance(part.get("pattern"), str)]
        if encoded.count(b'"pattern') > MAX_PATTERNS:
            raise ValueError(f"its schema has more than {MAX_PATTERNS} patterns")
        for part in patterned:
            if _BACKTRACKS.search(part["pattern"]):
                self.unchecked.append(part.pop("pattern"))
        if "json-schema.org" not in str(self.root.get("$schema", "")):
            self.root.pop("$schema", None)
        self._validator, self._reach = _compile(self.root)
        self._shape = _Shape(self.root, [self.root])

    def check(self, encoded: bytes) -> bytes:
        """The arguments to send, which mean to any parser what was checked. Raises Invalid."""
        try:
            arguments = jsonrpc.decode(encoded)
            if type(arguments) is not dict:  # Before 2019-09, a `$ref` hides the root's `type`.
                raise Invalid("they must be an object")
            self._check_size(arguments, len(encoded))
            if not self._validator.is_valid(arguments):
                raise Invalid(self._explain(arguments, len(encoded)))
            self._shape.check_spelling(arguments)
            again = jsonrpc.encode(arguments)
        except Invalid:
            raise
        except (ValueError, *jsonrpc.BAD_JSON) as error:
            raise Invalid(f"they cannot be read ({error})") from None
        # Parsers differ on a repeated key. It shows as a lost colon, unless an escape makes one.
        if again == encoded or (
            again.count(b":") == encoded.count(b":") and b"u003" not in encoded
        ):
            return encoded
        return again

    def _check_size(self, arguments: Any, size: int) -> None:
        reach, depth, work = self._reach, 0, 0
        is_safe = not (reach.refers or reach.doublings) and reach.effort * size <= MAX_CHECKING
        level = [] if is_safe else [arguments]
        while level:
            depth += 1
            if depth > MAX_NESTING and reach.refers:
                raise Invalid(f"they are nested more than {MAX_NESTING} deep")
            work += sum(map(len, level)) * reach.effort << min(depth, reach.doublings)
            if work > MAX_CHECKING:
                raise Invalid("they are too large, or too deep, for so intricate a schema")
            inner = (each.values() if type(each) is dict else each for each in level)
            level = [item for items in inner for item in items if type(item) in (dict, list)]

    def _explain(self, arguments: Any, size: int) -> str:
        if self._reach.weight * size > MAX_EXPLAINING:
            return "they do not match its inputSchema"
        errors = islice(self._validator.iter_errors(arguments), MAX_FAULTS)
        faults = [(".".join(map(str, error.instance_path)), error.message) for error in errors]
        return "; ".join(f"{path[:100]}: " * bool(path) + _brief(what) for path, what in faults)


class _Shape:
    """The names that a schema declares at one place in the arguments.

    Some firmware reads keys in any letter case, and ends them at a NUL. It would take `Percent`,
    which no schema checked, for `percent`.
    """

    def __init__(self, root: dict[str, Any], schemas: list[Any]) -> None:
        self._root = root
        self._parts: dict[int, dict[str, Any]] = {}
        while schemas:
            part = schemas.pop()
            if isinstance(part, dict) and id(part) not in self._parts:
                self._parts[id(part)] = part
                schemas += [*under(part, SAME_VALUE), resolve(root, part.get("$ref"))]
        self._declared: dict[str, list[Any]] = {}
        for part in self._parts.values():
            properties = part.get("properties")  # Where the validator never looks, it is anything.
            for name, inner in properties.items() if isinstance(properties, dict) else ():
                self._declared.setdefault(name, []).append(inner)
        self._folded = {name.casefold(): name for name in self._declared}
        self._inner: dict[str | None, _Shape] = {}

    def check_spelling(self, value: Any) -> None:
        if not self._parts:
            return
        if type(value) is list:
            for item in value:
                if type(item) in (dict, list):
                    self._at(None).check_spelling(item)
            return
        for key, item in value.items():
            known = key in self._declared
            if not known and (meant := self._folded.get(key.partition("\0")[0].casefold())):
                raise Invalid(f"write {meant!r}, not {key!r}")
            if type(item) in (dict, list):
                self._at(key if known else None).check_spelling(item)

    def _at(self, name: str | None) -> _Shape:
        """The shape of one property; for None, of the items and of the other properties."""
        if name not in self._inner:
            rest = ("items", "prefixItems", "additionalProperties")
            others = (inner for part in self._parts.values() for inner in under(part, rest))
            schemas = others if name is None else self._declared[name]
            self._inner[name] = _Shape(self._root, list(schemas))
        return self._inner[name]


def _compile(schema: dict[str, Any]) -> tuple[Any, Reach]:
    causes = []
    for draft in _DRAFTS:
        reach = Reach(schema, draft4=draft is jsonschema_rs.Draft4Validator)
        try:
            validator = draft(schema, offline=True, validate_formats=False, pattern_options=_LINEAR)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            causes.append(str(error).partition("\n")[0])
        else:
            return validator, reach
    raise ValueError(f"its schema is not valid: {_brief(causes[0])}")


def _brief(text: str) -> str:
    """A message starts with the value at fault, and ends with the rule."""
    return text if len(text) <= 300 else f"{text[:100]} … {text[-200:]}"

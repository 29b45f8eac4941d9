"""Rewrites a JSON schema into one that a grammar can enforce.

The result may be narrower than the original, as when an object is held to its declared keys. Where it has to be wider,
as without `uniqueItems`, only the validation of the finished answer holds the model to the original.
"""

from collections import Counter, deque
from collections.abc import Iterator
from enum import Enum
from itertools import permutations
from typing import Any

from slackwater.engine.frontend.schema_drafts import ANNOTATIONS, DEFS, Location, NormalizedSchema, SchemaError
from slackwater.engine.frontend.schema_patterns import regular_patterns

Schema = dict[str, Any]

_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"})
"""Those that llguidance enforces. Any other is an annotation."""
_NOT_IN_GRAMMARS = frozenset(
    {"not", "if", "then", "else", "dependentRequired", "dependentSchemas", "propertyNames", "unevaluatedProperties"}
    | {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"}
)
_STRUCTURE = frozenset(
    {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "required"}
    | {"minProperties", "dependentRequired", "dependentSchemas", "then", "else", "items", "prefixItems"}
)
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_LARGEST_BOUND = 9 * 10**18  # llguidance computes with 64-bit integers.
_MOST_PERMUTED = 4  # A set of 4 values can be written in 65 ways.
_MOST_STEPS = 300_000

# llguidance's own pattern for a date lets in the year 0, and February 29 of any year.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_REAL_DATE = f"^({_YEAR}-(0[^2]-|1.-|02-([01]|2[0-8]))|(..{_FOURS}|{_FOURS}00)-02-29)"
_KEY_FORMATS = {
    "uuid": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}


class _Closing(Enum):
    """Which objects a subschema holds to their declared keys. The values end the names of definitions."""

    ALL = ""
    NESTED = "_part"
    """Other subschemas describe the same object, and the one that joins them closes it."""
    NONE = "_open"
    """Other subschemas also describe the objects inside it."""


class RewrittenSchema:
    def __init__(self, source: NormalizedSchema, *, real_dates: bool = True) -> None:
        """Raises `SchemaError`. `real_dates` adds a pattern to each date, which needs llguidance's reading of it."""
        self.needed = False
        """The original has something that grammars refuse."""
        self.subschemas: list[tuple[Location, Schema]] = []
        """Each comes after those inside it."""
        self._source, self._real_dates, self._steps = source, real_dates, 0
        self._defs: dict[str, Any] = {}
        self._pending: deque[tuple[str, Any, _Closing]] = deque()
        self._tags: dict[int, list[str]] = {}
        for subschema in source.unions:
            self._find_tags(subschema)
        root = self._rewrite(source.root, _Closing.ALL)
        while self._pending:
            name, target, closing = self._pending.popleft()
            self._defs[name] = self._rewrite(target, closing)
        if root is False:
            raise SchemaError((), "no value satisfies it")
        self.schema: Schema = root | ({"$defs": self._defs} if self._defs else {})

    def _find_tags(self, union: Schema) -> None:
        """A variant must write its tag even if that has a default, or the answer could be any of the variants."""
        discriminator = union.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        for part in self._parts(union):
            properties = part.get("properties", {}).items()
            names = [name for name, each in properties if name == tag or (isinstance(each, dict) and "const" in each)]
            self._tags.setdefault(id(part), []).extend(names)

    def _parts(self, schema: Schema) -> Iterator[Schema]:
        """The schema, and each subschema that describes the same value."""
        stack, seen = [schema], set[int]()
        while stack:
            if not isinstance(part := stack.pop(), dict) or id(part) in seen:
                continue
            seen.add(id(part))
            inner = [self._source.target(part)] if "$ref" in part else []
            inner += [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
            inner += [part.get("then"), part.get("else"), *part.get("dependentSchemas", {}).values()]
            stack += reversed(inner)
            listed = sum(len(part.get(key, ())) for key in ("properties", "required", "enum"))
            self._count_steps(schema, len(inner) + listed)
            yield part

    def _count_steps(self, schema: Schema, steps: int) -> None:
        """A definition is read again for each subschema that joins it to others, which a small schema can abuse."""
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise SchemaError(self._source.location(schema), "too many subschemas are combined")

    def _rewrite(self, schema: Any, closing: _Closing) -> Any:
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True):
            self.needed = True
            return False
        keys, beside = self._declared_keys(schema) if closing is _Closing.ALL else (None, closing)
        inside = _Closing.NONE if beside is _Closing.NONE else _Closing.ALL
        out: Schema = {} if keys is None else {"properties": dict.fromkeys(keys, True)}
        for key, value in schema.items():
            if key in _NOT_IN_GRAMMARS:
                self.needed = True
            elif key in ("items", "additionalProperties"):
                out[key] = self._rewrite(value, inside)
            elif key in ("properties", "patternProperties"):
                out[key] = out.get(key, {}) | {name: self._rewrite(each, inside) for name, each in value.items()}
            elif key in ("prefixItems", "allOf"):
                out[key] = [self._rewrite(each, beside if key == "allOf" else inside) for each in value]
            elif key in ("anyOf", "oneOf"):
                out[key] = [self._rewrite(each, beside) for each in self._enforceable(value)]
            elif key == "$ref":
                out[key] = self._reference(value.removeprefix(DEFS), beside)
            elif key != "discriminator":
                out[key] = value
        if keys is not None:
            out["additionalProperties"] = False
        if tags := self._tags.get(id(schema)):
            out["required"] = list(dict.fromkeys([*tags, *out.get("required", ())]))
        if "oneOf" in out:
            self.needed = True
            _add_rule(out, "anyOf", out.pop("oneOf"))
        self._rewrite_string(schema, out)
        self._rewrite_object(schema, out)
        self._rewrite_set(schema, out)
        for key in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
            if out.get(key, 0) * (-1 if key in _LOWER_BOUNDS else 1) > _LARGEST_BOUND:
                self.needed = True
                del out[key]
        self.subschemas.append((self._source.location(schema), out))
        return out

    def _reference(self, name: str, closing: _Closing) -> str:
        if (variant := name + closing.value) not in self._defs:
            self._defs[variant] = None
            self._pending.append((variant, self._source.defs[name], closing))
        return DEFS + variant

    def _declared_keys(self, schema: Schema) -> tuple[list[str] | None, _Closing]:
        """The only keys that the object may have, if it is to be closed here, and how its other parts are closed."""
        joined = [each for each in schema.get("allOf", ()) if isinstance(each, dict) and each.keys() - ANNOTATIONS]
        others = len(joined) + len(schema.keys() & {"$ref", "anyOf", "oneOf"})
        if others <= 1 and not schema.keys() & _STRUCTURE:
            return None, _Closing.ALL
        parts = list(self._parts(schema))
        if next((key for key in schema if key in ("properties", "$ref", "allOf")), None) != "properties":
            parts.append(parts.pop(0))  # The answer has its keys in the order in which the schema has them.
        declared = Counter(name for part in parts for name in part.get("properties", ()))
        required = [name for part in parts for name in part.get("required", ())]
        required += [name for part in parts for names in part.get("dependentRequired", {}).values() for name in names]
        keys, patterns = list(dict.fromkeys([*declared, *required])), schema.get("patternProperties")
        wants_more = any(
            part.get("additionalProperties", False) is not False
            or part.get("unevaluatedProperties", False) is not False
            or "propertyNames" in part
            or any(isinstance(value, dict) for value in _listed_values(part) or ())
            or (part is not schema and "patternProperties" in part)
            or (part.get("minProperties", 0) > len(keys) and not patterns)
            for part in parts
        )
        arrays = sum("items" in part or "prefixItems" in part for part in parts)
        overlap = others and (wants_more or patterns or arrays > 1 or max(declared.values(), default=0) > 1)
        closed = (declared or patterns) and not wants_more and "additionalProperties" not in schema
        return keys if closed else None, _Closing.NONE if overlap else _Closing.NESTED

    def _enforceable(self, branches: list[Any]) -> list[Any]:
        """Without the strings whose patterns cannot be enforced, if that leaves the model more than null."""
        kept = [each for each in branches if not (isinstance(each, dict) and _unenforceable(each))]
        if len(kept) == len(branches) or all(isinstance(each, dict) and each.get("type") == "null" for each in kept):
            return branches
        self.needed = True
        return kept

    def _rewrite_string(self, schema: Schema, out: Schema) -> None:
        # zod's pattern for a time forbids the offset that the format requires.
        if "format" in out and (out["format"] not in _FORMATS or (out["format"] == "time" and "pattern" in out)):
            self.needed = True
            del out["format"]
        if "pattern" not in out:
            if self._real_dates and out.get("format") in ("date", "date-time"):
                out["pattern"] = _REAL_DATE
            return
        if reason := _unenforceable(schema):
            at = (*self._source.location(schema), "pattern")
            raise SchemaError(at, f"{reason} cannot be followed while decoding, and no `format` stands in for it")
        patterns = regular_patterns(out.pop("pattern")).patterns
        self.needed |= patterns != [schema["pattern"]]
        for pattern in patterns:
            _add_rule(out, "pattern", pattern)

    def _rewrite_object(self, schema: Schema, out: Schema) -> None:
        names, values = self._resolved(schema.get("propertyNames")), out.get("additionalProperties", True)
        if names and values is not False and "patternProperties" not in out:
            if (listed := _listed_values(names)) is not None:
                if isinstance(values, dict):  # As a definition, it is written once for all the keys.
                    self._defs[name := f"values{len(self._defs)}"] = values
                    values = {"$ref": DEFS + name}
                own = out.get("properties", {})
                self._count_steps(schema, len(listed))
                out["properties"] = {key: own.get(key, values) for key in listed if isinstance(key, str)}
                out["additionalProperties"] = False
            elif (pattern := _key_pattern(names)) and not out.get("properties"):
                out |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        if counts := out.keys() & {"minProperties", "maxProperties"}:
            declared = {name for part in (out, *self._parts(schema)) for name in part.get("properties", ())}
            if declared - set(out.get("required", ())):  # llguidance cannot count optional keys.
                self.needed = True
                for key in counts:
                    del out[key]

    def _rewrite_set(self, schema: Schema, out: Schema) -> None:
        if not schema.get("uniqueItems") or schema.keys() & {"prefixItems", "enum", "const"}:
            return
        if (values := _listed_values(self._resolved(schema.get("items")))) is None:
            return
        out["maxItems"] = min(out.get("maxItems", len(values)), len(values))
        if len(values) <= _MOST_PERMUTED and out.get("type") == "array" and len(str(values)) < 1000:
            out["enum"] = [list(each) for length in range(len(values) + 1) for each in permutations(values, length)]

    def _resolved(self, schema: Any) -> Schema:
        """The subschema or what it refers to. Empty if it is absent or a boolean."""
        if isinstance(schema, dict) and "$ref" in schema:
            schema = self._source.target(schema)
        return schema if isinstance(schema, dict) else {}


def _add_rule(schema: Schema, keyword: str, value: Any) -> None:
    if keyword in schema:
        schema.setdefault("allOf", []).append({keyword: value})
    else:
        schema[keyword] = value


def _unenforceable(schema: Schema) -> str | None:
    """What a grammar cannot follow in the schema's pattern. With a known format, it need not."""
    if "pattern" not in schema or schema.get("format") in _FORMATS - {"time"}:
        return None
    return regular_patterns(schema["pattern"]).left_out


def _listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return [True, False] if schema.get("type") == "boolean" and "enum" not in schema else schema.get("enum")


def _key_pattern(names: Schema) -> str | None:
    if "pattern" in names:
        return next(iter(regular_patterns(names["pattern"]).patterns), None)
    if names.get("format") in _KEY_FORMATS:
        return _KEY_FORMATS[names["format"]]
    if names.keys() & {"minLength", "maxLength"}:
        longest = int(names["maxLength"]) if "maxLength" in names else ""
        return rf"^[\s\S]{{{int(names.get('minLength', 0))},{longest}}}$"
    return None

"""A JSON schema of any draft, from 4 on, as one of draft 2020-12 that accepts the same values.

The grammar and the validator both start from this form, so they read a schema alike. Its references all point into its
own top `$defs`, and it has no `$schema` or `$id`, so nothing that reads it has anything to fetch.
"""

import re
from collections import deque
from typing import Any
from urllib.parse import unquote, urljoin

from slackwater.core.errors import Kind, RequestError
from slackwater.engine.frontend.schema_patterns import portable

Location = tuple[str | int, ...]
"""The keys that lead to a subschema, in the schema as the client wrote it."""

DEFS = "#/$defs/"
ANNOTATIONS = frozenset({"title", "description"})
_MOST_SUBSCHEMAS, _LONGEST_PATTERN = 50_000, 200_000
_ONE_SCHEMA = frozenset(
    {"items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"}
    | {"not", "if", "then", "else"}
)
_LIST_OF_SCHEMAS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas"})
_VALUES = frozenset(
    {"type", "enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains"}
    | {"required", "dependentRequired", "minProperties", "maxProperties", "pattern", "discriminator"}
)


class SchemaError(RequestError):
    """A schema cannot be enforced. `problem` says where in it, and why."""

    def __init__(self, at: Location, reason: str) -> None:
        self.problem = f"at `{'.'.join(map(str, at))[-120:]}`, {reason}" if at else reason
        super().__init__(Kind.INVALID_REQUEST, f"A schema cannot be enforced ({self.problem}); change that.")


class NormalizedSchema:
    def __init__(self, original: dict[str, Any]) -> None:
        """Raises `SchemaError`. A keyword's value of the wrong type is kept, for the validator to refuse."""
        self.defs: dict[str, Any] = {}
        self.unions: list[dict[str, Any]] = []
        """The subschemas that have a `oneOf` or OpenAPI's `discriminator`."""
        self._locations: dict[int, Location] = {}
        self._by_uri: dict[str, tuple[Any, Location]] = {"": (original, ())}
        self._references: dict[int, str] = {}
        self._id_keyword = "id" if "draft-04" in str(original.get("$schema")) else "$id"
        self._find_references(original, "", ())
        self._targets = {uri: self._resolve(uri) for uri in set(self._references.values())}
        self._target_ids = {id(target[0]) for target in self._targets.values() if target}
        self._names: dict[int, str] = {}
        self._pending: deque[tuple[str, Any, Location]] = deque()
        self.root: dict[str, Any] = self._keywords(original, ())
        while self._pending:  # Not by recursion, since a chain of references may be long.
            name, target, at = self._pending.popleft()
            self.defs[name] = self._keywords(target, at) if isinstance(target, dict) else target

    @property
    def whole(self) -> dict[str, Any]:
        return self.root | {"$defs": self.defs}

    def location(self, subschema: Any) -> Location:
        return self._locations.get(id(subschema), ())

    def target(self, subschema: dict[str, Any]) -> Any:
        """What the subschema's `$ref` points to."""
        return self.defs[subschema["$ref"].removeprefix(DEFS)]

    def _find_references(self, value: dict[str, Any] | list[Any], base: str, at: Location) -> None:
        """A reference may point anywhere in the document, so every value is searched."""
        if isinstance(value, dict):
            if isinstance(own := value.get(self._id_keyword), str):
                self._by_uri.setdefault(uri := _joined(base, own).removesuffix("#"), (value, at))
                base = uri.partition("#")[0]
            if isinstance(anchor := value.get("$anchor"), str):
                self._by_uri.setdefault(f"{base}#{anchor}", (value, at))
            if isinstance(reference := value.get("$ref"), str):
                self._references[id(value)] = _joined(base, reference)
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, dict | list):
                self._find_references(each, base, (*at, key))

    def _resolve(self, uri: str) -> tuple[Any, Location] | None:
        base, _, pointer = uri.partition("#")
        if pointer and not pointer.startswith("/"):
            return self._by_uri.get(uri)
        try:
            value, at = self._by_uri[base]
            for escaped in unquote(pointer).split("/")[1:]:
                key = int(escaped) if isinstance(value, list) else escaped.replace("~1", "/").replace("~0", "~")
                value, at = value[key], (*at, key)
        except (LookupError, TypeError, ValueError):
            return None
        return (value, at) if isinstance(value, dict | bool) else None

    def _reference(self, target: Any, at: Location) -> str:
        if id(target) not in self._names:
            readable = re.sub(r"[^A-Za-z0-9]", "_", str(at[-1])[:40] if at else "root")
            self._names[id(target)] = name = f"{readable}_{len(self._names)}"
            self._pending.append((name, target, at))
        return DEFS + self._names[id(target)]

    def _subschema(self, value: Any, at: Location) -> Any:
        if not isinstance(value, dict):
            return value
        return {"$ref": self._reference(value, at)} if id(value) in self._target_ids else self._keywords(value, at)

    def _keywords(self, given: dict[str, Any], at: Location) -> dict[str, Any]:
        out: dict[str, Any] = {}
        self._locations[id(out)] = at
        if len(self._locations) > _MOST_SUBSCHEMAS:
            raise SchemaError((), f"it has more than {_MOST_SUBSCHEMAS:,} subschemas")
        for key, value in _in_draft_2020(given).items():
            if key in _ONE_SCHEMA:
                out[key] = self._subschema(value, (*at, key))
            elif key in _LIST_OF_SCHEMAS and isinstance(value, list):
                out[key] = [self._subschema(each, (*at, key, index)) for index, each in enumerate(value)]
            elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                names = [_pattern(name, (*at, key)) for name in value] if key == "patternProperties" else value
                subschemas = (self._subschema(each, (*at, key, name)) for name, each in value.items())
                out[key] = dict(zip(names, subschemas, strict=True))
            elif key == "$ref":
                if not isinstance(value, str) or (target := self._targets[self._references[id(given)]]) is None:
                    raise SchemaError((*at, key), "the reference is to nothing in this schema, and none is fetched")
                out[key] = self._reference(*target)
            elif key in ("$dynamicRef", "$recursiveRef"):
                raise SchemaError((*at, key), "only `$ref` is supported")
            elif key == "pattern" and isinstance(value, str):
                out[key] = _pattern(value, (*at, key))
            elif key in ("required", "type") and isinstance(value, list) and all(isinstance(v, str) for v in value):
                out[key] = list(dict.fromkeys(value))
            elif key in _VALUES or key in _LIST_OF_SCHEMAS or key in _SCHEMAS_BY_NAME:
                out[key] = value
        out |= {key: given[key] for key in ("format", *sorted(ANNOTATIONS)) if isinstance(given.get(key), str)}
        if "oneOf" in out or "discriminator" in out:
            self.unions.append(out)
        return out


def _pattern(given: str, at: Location) -> str:
    if len(given) > _LONGEST_PATTERN:
        raise SchemaError(at, f"the pattern has more than {_LONGEST_PATTERN:,} characters")
    return portable(given)


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):
        return base + reference
    try:
        return urljoin(base, reference)[:2048]
    except ValueError:
        return reference[:2048]


def _in_draft_2020(given: dict[str, Any]) -> dict[str, Any]:
    """One subschema's own keywords. Some clients write null for a keyword that is not set."""
    out = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(out.get("items"), list):
        out["prefixItems"], out["items"] = out["items"], out.get("additionalItems", True)
    if out.get("prefixItems") == []:
        del out["prefixItems"]
    if isinstance(out.get("required"), bool):
        del out["required"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(out.get(exclusive), bool) and out.pop(exclusive) and bound in out:
            out[exclusive] = out.pop(bound)
    if isinstance(dependencies := out.get("dependencies"), dict):
        for name, each in dependencies.items():
            keyword = "dependentRequired" if isinstance(each, list) else "dependentSchemas"
            if keyword not in given:
                out.setdefault(keyword, {})[name] = each
    return out

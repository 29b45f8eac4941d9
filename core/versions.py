"""The versions of a request's record, so that a worker never runs a request whose fields it does not all know.

Version 1 is what release 73b6fa9 stored. A later field is declared with `since`, and is written only while it is set,
so a request that does not use it still runs on older workers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar, get_args

T = TypeVar("T")


def since(version: int, default: T) -> T:
    """Declare a field that `version` added. Its default must mean what a request without the field meant."""
    return field(default=default, metadata={"since": version})


@dataclass(frozen=True, slots=True)
class _Layout:
    names: frozenset[str]
    order: tuple[str, ...]
    nested: dict[str, type]
    """The fields that hold a record, or a tuple of records."""
    later: dict[str, tuple[int, Any]]
    """The version and the default of each field that was declared with `since`."""
    versioned: tuple[str, ...]
    """The nested fields whose records have later fields, at any depth."""
    newest: int
    released: tuple[str, ...]
    """The fields of version 1."""
    later_values: Callable[[Any], Any]
    later_defaults: Any
    """What `later_values` gives for a record that sets none of them, as most do. Every queued item is checked so."""


@cache
def _layout(kind: type) -> _Layout:
    own = fields(kind)
    nested: dict[str, Any] = {
        each.name: inner for each in own for inner in (each.type, *get_args(each.type)) if is_dataclass(inner)
    }
    later = {each.name: (each.metadata["since"], each.default) for each in own if "since" in each.metadata}
    versions = [version for version, _ in later.values()] + [_layout(inner).newest for inner in nested.values()]
    order = tuple(each.name for each in own)
    versioned = tuple(name for name, inner in nested.items() if _layout(inner).newest > 1)
    released = tuple(name for name in order if name not in later)
    later_values = attrgetter(*later) if later else lambda _: None
    defaults = later_values(SimpleNamespace(**{name: default for name, (_, default) in later.items()}))
    newest = max(versions, default=1)
    return _Layout(frozenset(order), order, nested, later, versioned, newest, released, later_values, defaults)


def newest_version(kind: type) -> int:
    return _layout(kind).newest


def needed_version(record: Any) -> int:
    """The oldest version that knows every field that is set in `record`, at any depth."""
    kind: type = type(record)
    if (layout := _layout(kind)).newest == 1:
        return 1
    needed = 1
    if layout.later_values(record) != layout.later_defaults:
        needed = max(version for name, (version, default) in layout.later.items() if getattr(record, name) != default)
    for name in layout.versioned:
        if value := getattr(record, name):
            needed = max(needed, *map(needed_version, _each(value)))
    return needed


def without_unused_fields(record: Any) -> Any:
    """What is serialized for `record`: its fields in their order, less the later ones that have their defaults."""
    if record is None:
        return None
    if isinstance(record, tuple):
        return tuple(map(without_unused_fields, record))
    kind: type = type(record)
    if (layout := _layout(kind)).newest == 1:
        return record
    names = layout.released
    if layout.later_values(record) != layout.later_defaults:
        unused = {name for name, (_, default) in layout.later.items() if getattr(record, name) == default}
        names = tuple(name for name in layout.order if name not in unused)
    values = {name: getattr(record, name) for name in names}
    for name in layout.versioned:
        if values.get(name):
            values[name] = without_unused_fields(values[name])
    return values


def unknown_field(kind: type, parsed: Any) -> str | None:
    """The path of a field in `parsed` that the record type `kind` lacks. A value of the wrong type is passed over."""
    if not isinstance(parsed, dict):
        return None
    layout = _layout(kind)
    if not layout.names.issuperset(parsed):
        return str(next(name for name in parsed if name not in layout.names))
    for name, inner in layout.nested.items():
        for value in _each(parsed.get(name)):
            if (path := unknown_field(inner, value)) is not None:
                return f"{name}.{path}"
    return None


def _each(value: Any) -> Iterator[Any]:
    return iter(value if isinstance(value, tuple | list) else () if value is None else (value,))

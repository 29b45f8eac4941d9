"""Records with fields from later versions."""

from dataclasses import dataclass

import msgspec
import pytest

from slackwater.core import versions


@dataclass(slots=True)
class Part:
    name: str = ""
    weight: float | None = versions.since(3, None)


@dataclass(slots=True)
class Whole:
    text: str = ""
    first: Part | None = None
    others: tuple[Part, ...] = ()
    priority: int = versions.since(2, 0)


@pytest.mark.parametrize(
    ("record", "version", "written"),
    [
        (Whole("a"), 1, '{"text":"a","first":null,"others":[]}'),
        (Whole(first=Part("b"), others=(Part(),)), 1, '{"text":"","first":{"name":"b"},"others":[{"name":""}]}'),
        (Whole(priority=1), 2, '{"text":"","first":null,"others":[],"priority":1}'),
        (Whole(first=Part(weight=0.0)), 3, '{"text":"","first":{"name":"","weight":0.0},"others":[]}'),
        (Whole(others=(Part(weight=1.0),)), 3, '{"text":"","first":null,"others":[{"name":"","weight":1.0}]}'),
    ],
)
def test_a_later_field_is_written_and_raises_the_version_only_while_it_is_set(record, version, written):
    assert (versions.needed_version(record), versions.newest_version(Whole)) == (version, 3)
    assert msgspec.json.encode(versions.without_unused_fields(record)).decode() == written
    assert msgspec.json.decode(written, type=Whole) == record

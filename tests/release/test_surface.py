"""Whatever a user of 73b6fa9 could call, set or read is still there."""

import pytest

from tests.release import surface
from tests.release.installation import DATA, opened


def test_nothing_public_has_gone_or_become_required(tmp_path):
    released = surface.from_text((DATA / "surface.txt").read_text(encoding="utf-8"))
    with opened(f"sqlite:///{tmp_path / 'slackwater.db'}", tmp_path) as site:
        breaks = list(surface.breaks(released, surface.collect(site)))
    assert released and not breaks, "\n".join(breaks)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"body.new": {"string"}}, []),
        ({"body.model": {"string"}}, []),
        ({"body.new": {"object"}, "body.new.name": {"required"}}, []),
        ({"body": {"object", "oneOf:2"}, "body.new": {"required"}}, []),
        ({"body.new": {"required"}}, ["route: body.new is now required"]),
        ({"body.tier": {"=flex", "required"}}, ["route: body.tier is now required"]),
        ({"--flag": {"required"}}, ["route: --flag is now required"]),
        ({"body.tier": {"=sync"}}, ["route: body.tier has lost =flex"]),
        ({"body.tier": None}, ["route: body.tier is gone"]),
    ],
)
def test_additions_pass_and_breaks_are_named(change, expected):
    then = {"body": {"object"}, "body.model": {"string", "required"}, "body.tier": {"=flex"}}
    now = {name: facts for name, facts in (then | change).items() if facts is not None}
    assert list(surface.breaks({"route": then}, {"route": now, "new route": {"body": {"required"}}})) == expected


def test_a_route_that_took_no_body_may_not_require_a_field():
    now = {"route": {}, "route takes JSON": {"body": {"object"}, "body.a": {"required"}, "body.b": {"string"}}}
    assert list(surface.breaks({"route": {}}, now)) == ["route takes JSON: body.a is now required"]

import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from slackwater.core.hours import parse_hours

DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize("text", ["mon-fri 7:00-19:00", "MONDAY \u2013 Friday 07-19", "Mon-Wed 7-19; thurs-fri 7 - 19"])
def test_hours_as_people_type_them(text):
    assert parse_hours(text, "UTC") == parse_hours("Mon-Fri 07:00-19:00", "UTC")


@pytest.mark.parametrize(
    "text", ["", "Sat", "Sat, Sun 8-9", "9-9", "24-3", "3-25", "7pm-6am", "Mox 1-2", "1:60-3", "1-2,"]
)
def test_hours_that_could_mean_something_else_are_refused(text):
    with pytest.raises(ValueError):
        parse_hours(text, "UTC")


def test_a_night_follows_the_zones_clock_when_that_changes():
    hours = parse_hours("22:00-06:00", "Europe/Berlin")
    assert list(hours.windows(at("2027-03-27T12:00Z"), at("2027-03-29T12:00Z"))) == [
        (at("2027-03-27T21:00Z"), at("2027-03-28T04:00Z")),
        (at("2027-03-28T20:00Z"), at("2027-03-29T04:00Z")),
    ]
    assert hours.closed_between(at("2027-03-28T12:00Z")) == (at("2027-03-28T04:00Z"), at("2027-03-28T20:00Z"))


def test_windows_agree_with_the_clock_on_the_wall():
    rng, start = random.Random(0), at("2027-01-04T00:00Z")
    for _ in range(60):
        zone = rng.choice(["UTC", "Asia/Kathmandu", "America/Los_Angeles"])
        entries = [(rng.randrange(7), rng.randrange(7), *rng.sample(range(24), 2)) for _ in range(rng.randint(1, 3))]
        hours = parse_hours(", ".join(f"{DAYS[a]}-{DAYS[b]} {begins}-{ends}" for a, b, begins, ends in entries), zone)
        open_hours = {
            (24 * (a + day) + begins + hour) % 168
            for a, b, begins, ends in entries
            for day in range((b - a) % 7 + 1)
            for hour in range((ends - begins) % 24)
        }
        windows = list(hours.windows(start, start + 7 * 86400))
        assert sum(closes - opens for opens, closes in windows) == 3600 * len(open_hours)
        for now in (start + rng.uniform(0, 7 * 86400) for _ in range(30)):
            local = datetime.fromtimestamp(now, ZoneInfo(zone))
            expected = 24 * local.weekday() + local.hour in open_hours
            assert hours.contains(now) == any(opens <= now < closes for opens, closes in windows) == expected

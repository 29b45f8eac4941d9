"""The fields that say when a batch runs."""

import pytest

from slackwater.protocol.common.schedule import ScheduleFields


@pytest.mark.parametrize("text", ["0001-01-01T00:00:00+01:00", "0001-01-01T00:00:00Z", "1969-12-31T23:59:59Z"])
def test_a_start_time_before_1970_is_no_start_time(text):
    assert ScheduleFields(not_before=text).schedule().not_before is None


def test_a_later_start_time_that_has_passed_is_kept():
    assert ScheduleFields(not_before="1970-01-02T01:00:00+01:00").schedule().not_before == 86400

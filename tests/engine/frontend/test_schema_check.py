import resource

import pytest

from slackwater.engine.frontend import schema_check
from slackwater.engine.frontend.schema_check import schema_problem
from tests.support.schemas import doubling, wide


def test_a_schema_that_takes_gigabytes_is_refused_by_its_limit_and_costs_the_caller_no_memory():
    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert "limit of 2 s of CPU time or 128 MB" in schema_problem(doubling())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb < 20_000
    assert schema_problem(doubling(3)) == ""


def test_after_a_slow_check_only_its_own_account_waits(monkeypatch):
    waits = []
    monkeypatch.setattr(schema_check, "_QUICK_S", -60)
    monkeypatch.setattr(schema_check.time, "sleep", waits.append)
    for number, account in enumerate(["slow", "other", "slow"]):
        assert schema_problem({"const": f"rest {number}"}, account) == ""
    assert waits[:2] == [0, 0] and waits[2] > 60


@pytest.mark.parametrize("required", [True, False])
def test_a_schema_of_thousands_of_fields_passes(required):
    assert schema_problem(wide(3000, required=required)) == ""


@pytest.mark.parametrize("link", [lambda to: to, lambda to: {"type": "array", "items": to}, lambda to: {"anyOf": [to]}])
def test_a_chain_of_references_is_refused_before_it_can_overflow_the_stack(link):
    def chain(length):
        links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
        return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}

    problems = [schema_problem(chain(length)) for length in (100, 295, 395, 595, 5000)]
    assert problems[0] == "" and "`$ref`" in problems[-1]

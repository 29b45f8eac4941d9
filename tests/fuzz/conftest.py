import random

import pytest

_LONG_RUN = 35


@pytest.fixture(params=[pytest.param(1, id="short"), pytest.param(_LONG_RUN, id="long", marks=pytest.mark.slow)])
def fuzz(request):
    """Calls `check(rng)` for `cases` seeds, or for more in the long run, and returns what the calls return."""

    def run(check, cases):
        returned = set()
        for seed in range(cases * request.param):
            try:
                returned.add(check(random.Random(seed)))
            except Exception as error:
                error.add_note(f"The seed was {seed}.")
                raise
        return returned

    return run

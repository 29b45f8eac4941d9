"""The long fault run: every fault of the test in tests/fleet, many times over.

python -m benchmarks.faults [--items 100000] [--rounds 8] [--seed 2]
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.servers import record
from tests.fleet.faults import FAULTS, trial

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--items", 100_000), ("--rounds", 8), ("--seed", 2)):
        parser.add_argument(flag, type=int, default=default)
    args, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, trial(Path(folder), args.seed) as fleet:
        problems = fleet.run(args.items, FAULTS * args.rounds)
    figures = {
        "faults": len(FAULTS) * args.rounds,
        "batches": len(fleet.acknowledged),
        "items": sum(map(len, fleet.acknowledged.values())),
        "sync_answers_around_outages": fleet.sync_answers,
        "seconds": round(time.monotonic() - started),
        "problems": problems,
    }
    record("faults", figures)
    print(figures)
    raise SystemExit(bool(problems))

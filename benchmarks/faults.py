"""The soak: items pass through PostgreSQL and Redis under every fault, poisonous items and a rolling upgrade.

python -m benchmarks.faults [--items 1000000] [--rounds 2] [--seed 2] [--upgrade-from 73b6fa9]
"""

import argparse
import json
import shutil
import signal
import time
from contextlib import ExitStack

from benchmarks.revisions import BASELINE, export
from benchmarks.servers import OUT, record
from tests.fleet.soak import POISONS, Soak

LARGEST_BATCH = 5000


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--items", 1_000_000), ("--rounds", 2), ("--seed", 2)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--upgrade-from", default=BASELINE, metavar="REVISION")
    args, started, logs = parser.parse_args(), time.monotonic(), OUT / "faults"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stops the fleet.
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    print(f"The processes' logs are in {logs}")
    with ExitStack() as stack:
        soak = Soak(logs, args.seed, stack, export(args.upgrade_from), LARGEST_BATCH)
        problems = soak.run(args.items, schedule := soak.schedule(args.rounds))
    figures = {
        "faults_and_upgrade_steps": len(schedule),
        "schemas": soak.schemas,
        "batches": len(soak.acknowledged),
        "items": sum(map(len, soak.acknowledged.values())),
        "poisonous_items": len(POISONS) * args.rounds,
        "workers_ended_by_poison": soak.deaths,
        "sync_answers_around_outages": soak.sync_answers,
        "seconds": round(time.monotonic() - started),
        "problems": problems,
    }
    record("faults", figures)
    print(json.dumps(figures, indent=1))
    return not problems


if __name__ == "__main__":
    raise SystemExit(not main())

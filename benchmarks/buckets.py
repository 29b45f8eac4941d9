"""`slackwater run` from a Parquet data set in a bucket to a bucket, killed halfway and resumed, with a backend that
does no work: its time for each size, and its peak memory.

python -m benchmarks.buckets 100000 1000000
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import pyarrow as pa
import s3fs
from pyarrow import parquet

from benchmarks.idle_fleet import PeakMemory, idle_fleet
from benchmarks.servers import record
from slackwater.client import Client
from tests.support.s3 import BUCKET, s3_server
from tests.support.serving import SLACKWATER, environment

FILE_ROWS = 100_000
COMMAND = [SLACKWATER, "run", f"s3://{BUCKET}/in/", "-o", f"s3://{BUCKET}/out.parquet", "--prompt", "{body}"]


def body(number: int) -> str:
    return f"Ticket {number}: I was charged twice for order {number * 7919 % 1_000_003}, and would like a refund."


def saved_results(data_dir: Path) -> int:
    for path in data_dir.glob("jobs/job-*/job.db"):
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT coalesce(max(arrival), 0) FROM outcomes").fetchone()[0]
    return 0


def run_client(variables: dict[str, str], kill_at: int | None) -> tuple[float, float]:
    """Returns the client's CPU seconds and its peak resident MB."""
    with (
        subprocess.Popen(COMMAND, env=variables) as process,
        PeakMemory(client := psutil.Process(process.pid)) as memory,
    ):
        while process.poll() is None:
            cpu_s = sum(client.cpu_times()[:2])
            if kill_at and saved_results(Path(variables["SLACKWATER_DATA_DIR"])) >= kill_at:
                process.kill()
            time.sleep(0.2)
    assert process.returncode == (-9 if kill_at else 0)
    return cpu_s, memory.peak / 1e6


def measure(rows: int, folder: Path) -> dict[str, float]:
    with s3_server() as aws, idle_fleet(folder) as fleet:
        bucket = s3fs.S3FileSystem(
            key=aws["AWS_ACCESS_KEY_ID"],
            secret=aws["AWS_SECRET_ACCESS_KEY"],
            endpoint_url=aws["AWS_ENDPOINT_URL"],
            client_kwargs={"region_name": aws["AWS_DEFAULT_REGION"]},
        )
        for first in range(0, rows, FILE_ROWS):
            ids = range(first, min(first + FILE_ROWS, rows))
            with bucket.open(f"{BUCKET}/in/{first:09}.parquet", "wb") as file:
                parquet.write_table(pa.table({"id": ids, "body": list(map(body, ids))}), file)
        variables = environment(
            SLACKWATER_URL=fleet.url, SLACKWATER_API_KEY=fleet.key, SLACKWATER_DATA_DIR=folder / "client", **aws
        )
        began = time.monotonic()
        cpu_s, peaks_mb = zip(run_client(variables, rows // 2), run_client(variables, None), strict=True)
        seconds = time.monotonic() - began
        result = parquet.read_table(pa.BufferReader(bucket.cat(f"{BUCKET}/out.parquet")))
        assert result["id"].to_pylist() == list(range(rows)) and result["answer"].equals(result["body"])
        with Client(fleet.url, fleet.key) as client:
            assert sum(batch.progress.total for batch in client.batches()) == rows, "a row was sent twice"
    return {"seconds": seconds, "client_cpu_s": sum(cpu_s), "peak_mb": max(peaks_mb), "rows_per_s": rows / seconds}


if __name__ == "__main__":
    figures = {}
    for size in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            figures[size] = measure(int(size), Path(temporary))
        print(size, json.dumps(figures[size]), flush=True)
    record("buckets", figures)

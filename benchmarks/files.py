"""A large file through Files and Batches, on a backend that does no work: time by size, and the gateway's memory.

python -m benchmarks.files 50000 500000
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from openai import OpenAI

from benchmarks.idle_fleet import PeakMemory, idle_fleet
from benchmarks.servers import record


def measure(lines: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, idle_fleet(Path(folder)) as fleet:
        with (path := Path(folder) / "input.jsonl").open("w") as file:
            for number in range(lines):
                body = {
                    "model": "m",
                    "messages": [{"role": "user", "content": f"Ticket {number}. " + "Help me. " * 30}],
                }
                print(
                    json.dumps({"custom_id": f"ticket-{number}", "url": "/v1/chat/completions", "body": body}),
                    file=file,
                )
        client, marks = OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key), [time.monotonic()]
        with PeakMemory(psutil.Process(fleet.gateway.pid)) as memory, path.open("rb") as file:
            uploaded = client.files.create(file=file, purpose="batch")
            marks.append(time.monotonic())
            batch = client.batches.create(
                input_file_id=uploaded.id, endpoint="/v1/chat/completions", completion_window="24h"
            )
            for status in ("validating", "in_progress"):
                while (batch := client.batches.retrieve(batch.id)).status == status:
                    time.sleep(0.2)
                marks.append(time.monotonic())
            with client.files.with_streaming_response.content(batch.output_file_id) as output:
                assert sum(1 for _ in output.iter_lines()) == lines
            marks.append(time.monotonic())
    stages = zip(("upload_s", "validate_s", "run_s", "download_s"), marks, marks[1:], strict=False)
    figures = {name: end - start for name, start, end in stages} | {"us_per_line": 1e6 * (marks[-1] - marks[0]) / lines}
    return figures | {"file_mb": uploaded.bytes / 1e6, "gateway_growth_mb": (memory.peak - memory.first) / 1e6}


if __name__ == "__main__":
    record("files", figures := {lines: measure(int(lines)) for lines in sys.argv[1:]})
    print(json.dumps(figures, indent=1))

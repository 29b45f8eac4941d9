"""`slackwater run` with no server up, on the real model."""

import csv
import json
import signal
import subprocess

import psutil
import pytest

from tests.support.services import free_port, wait_for
from tests.support.serving import SLACKWATER, START_S, environment, gone, slackwater

pytestmark = pytest.mark.slow

SCHEMA = {"properties": {"topic": {"enum": ["billing", "login"]}, "urgent": {"type": "boolean"}}}


def test_one_command_does_the_job_across_a_ctrl_c_and_leaves_no_process(tmp_path):
    rows = [
        [f"{number:04}", "I cannot log in." if number % 2 else "You charged me twice;\nplease refund it."]
        for number in range(24)
    ]
    with (tmp_path / "in.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Tickets"], ["id", "Body"], *rows])
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    variables = {"SLACKWATER_DATA_DIR": tmp_path / "data", "SLACKWATER_PORT": free_port(), "SLACKWATER_SLOTS": 4}
    variables |= {"SLACKWATER_KV_CACHE_MB": 256, "SLACKWATER_THREADS": 1}
    command = [SLACKWATER, "run", "in.csv", "-o", "out.csv", "--prompt", "Classify: {body}", "--schema", "schema.json"]
    options = {"cwd": tmp_path, "env": environment(**variables), "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(command, **options) as process:
        assert "The header is row 2" in process.stderr.readline()
        job = process.stderr.readline().partition(":")[0]
        with subprocess.Popen(
            [SLACKWATER, "batches", "tail", job], env=options["env"], stdout=subprocess.PIPE, text=True
        ) as tail:
            assert "[" in tail.stdout.readline()
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            assert "Nothing is running now" in process.communicate(timeout=START_S)[1]
            tail.communicate()
    assert process.returncode == 130 and children and wait_for(lambda: all(map(gone, children)))

    done = subprocess.run(command, **options)
    assert done.returncode == 0 and "24 answered, 0 failed" in done.stderr, done.stderr
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *answered = csv.reader(file)
    assert header == ["id", "Body", "topic", "urgent", "error"] and [row[:2] for row in answered] == rows
    assert all(row[2] in ("billing", "login") and row[3] in ("true", "false") for row in answered)
    assert len(json.loads(slackwater("batches", "show", job, "--json", **variables).stdout)["batches"]) == 1

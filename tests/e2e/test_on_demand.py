"""`slackwater serve --on-demand` and `slackwater models`, on the real engine."""

import os
import signal

import pytest

from tests.support.models import EMBEDDING_MODEL, folder_of
from tests.support.services import wait_for
from tests.support.serving import MODEL, Serve, gone, slackwater

pytestmark = pytest.mark.slow

QUESTION = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 12}
COLD = {"gateway", "tasks", "loader"}


def models(server, *arguments):
    return slackwater("models", *arguments, SLACKWATER_URL=server.url, SLACKWATER_API_KEY=server.key)


def test_a_model_has_processes_only_while_it_has_work(tmp_path):
    with Serve(tmp_path, "--on-demand", MODEL, "--on-demand-idle-s", "1") as server:
        server.start()
        assert server.children().keys() == COLD
        assert [each["id"] for each in server.request("GET", "/v1/models").json()["data"]] == [MODEL]
        request_id = server.submit([QUESTION])
        assert "Paris" in server.run(QUESTION).json()["result"]["response"]
        engine = server.children()["engine"]
        assert "Paris" in server.responses(request_id)[0]["result"]["response"]
        wait_for(lambda: gone(engine) and server.children().keys() == COLD)
        assert models(server, "list").stdout.splitlines()[1].split()[:4] == [MODEL, "on", "demand", "unloaded"]
        refused = models(server, "add", tmp_path)
        assert (refused.returncode, "no readable config.json" in refused.stderr) == (1, True)


def test_an_added_model_runs_beside_an_always_on_one_and_outlasts_a_kill(tmp_path, database_url):
    added = str(folder_of(EMBEDDING_MODEL))
    with Serve(tmp_path, "--database-url", database_url) as server:
        server.start()
        assert models(server, "add", added).stdout.startswith("Added")
        server.steer(gate_close=1)
        request_id = server.submit([{"text": "A pear."}], added)
        while "responses" not in server.run({"request_id": request_id}).json()["result"]:
            assert server.run(QUESTION).status_code == 200
        server.steer(paused=True)
        request_id = server.submit([{"text": "A pear."}], added)
        server.kill_everything()
        server.start()
        server.steer(paused=False)
        assert "still run" in models(server, "remove", added).stdout
        assert server.responses(request_id)[0]["success"]
        wait_for(lambda: len(server.ranks()) == 1)
        assert added not in models(server, "list").stdout
        assert "WARNING" not in server.output


def test_an_on_demand_model_of_several_ranks_leaves_none_behind(tmp_path):
    with Serve(tmp_path, "--on-demand", MODEL, "--tensor-parallel", "3") as server:
        server.start()
        assert "Paris" in server.run(QUESTION).json()["result"]["response"]
        assert len(ranks := server.ranks()) == 3
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert all(map(gone, ranks))
        assert "WARNING" not in server.output


def test_draining_the_only_worker_leaves_the_gateway_up_and_a_restart_warns_of_waiting_batches(tmp_path):
    with Serve(tmp_path, "--model", EMBEDDING_MODEL) as server:
        server.start()
        (worker,) = slackwater("workers", "--data-dir", server.data_dir).stdout.splitlines()[:1]
        assert slackwater("drain", worker.split()[0], "--data-dir", server.data_dir).returncode == 0
        wait_for(lambda: "stays down until `slackwater serve` is restarted" in server.output)
        server.submit([{"text": "A pear."}] * 2, EMBEDDING_MODEL)
    with Serve(tmp_path, "--on-demand", MODEL) as server:
        server.start()
        assert f"Batches are waiting for {EMBEDDING_MODEL}, which is not served (unfinished items: 2)" in server.output

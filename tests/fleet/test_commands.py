"""The fleet's commands, as an operator runs them."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet.forked import ForkedFleet
from tests.fleet.processes import ADMIN_KEY, AI
from tests.support.services import wait_for


@pytest.fixture
def fleet(tmp_path, postgres):
    with postgres.database() as url, ForkedFleet(tmp_path, database_url=url) as fleet:
        yield fleet


def test_drain_and_sigterm_let_a_live_stream_finish(fleet):
    worker, other, gateway = fleet.worker(token_s=0.1), fleet.worker(model="other"), fleet.gateway()
    fleet.wait()
    name = f"{socket.gethostname()}/worker-0"
    assert [line.split()[1] for line in fleet.command("workers").stdout.splitlines()] == ["serving"] * 2
    assert "lists them" in fleet.command("drain", name[:-2]).stderr

    body = {"prompt": "a", "stream": True, "max_tokens": 50, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool, fleet.http.stream("POST", f"{gateway.url}{AI}/run/m", json=body) as stream:
        draining = pool.submit(fleet.command, "drain", name)
        gateway.process.send_signal(signal.SIGTERM)
        text = stream.read().decode()
    assert (text.count('"response":"a"'), text.endswith("[DONE]\n\n")) == (50, True)
    assert draining.result().stdout == f"Draining {name}\nDrained.\n"
    assert (worker.process.wait(60), gateway.process.wait(60), other.running) == (0, 0, True)


def test_logs_are_json_and_follow_a_request_by_its_id_without_its_text_or_key(fleet, receiver):
    worker, gateway, tasks = fleet.worker(), fleet.gateway(), fleet.tasks()
    fleet.wait()
    run = f"{gateway.url}{AI}/run/m"
    sync_id = fleet.http.post(run, json={"prompt": "confidential"}).headers["x-request-id"]
    submit = fleet.http.post(run, json={"prompt": "confidential", "queueRequest": True, "webhook_url": receiver.url})
    batch_id = submit.json()["result"]["request_id"]

    def logged(member, **fields):
        lines = [json.loads(line) for line in member.log.read_text().splitlines() if line != "ready"]
        return any(line.items() >= fields.items() for line in lines)

    wait_for(lambda: logged(gateway, request_id=sync_id, status=200, key="key_admin", role="gateway"))
    wait_for(lambda: logged(worker, request_id=sync_id, outcome="ok"))
    wait_for(lambda: logged(gateway, request_id=submit.headers["x-request-id"], batch=batch_id))
    wait_for(lambda: logged(tasks, request_id=batch_id, event="cf.workersAi.model.batch.succeeded"))
    everything = "".join(member.log.read_text() for member in fleet.members)
    assert ("confidential" in everything, ADMIN_KEY in everything) == (False, False)
    tasks.process.send_signal(signal.SIGINT)
    assert tasks.process.wait(60) == 0


@pytest.mark.slow
def test_gateways_that_are_given_no_admin_key_agree_on_one(fleet, tmp_path):
    gateways = [fleet.gateway(admin_key="") for _ in range(2)]
    fleet.wait()
    (saved,) = tmp_path.glob("*/admin.key")
    headers = {"authorization": f"Bearer {saved.read_text().strip()}"}
    assert [fleet.http.get(f"{each.url}/metrics", headers=headers).status_code for each in gateways] == [200, 200]
    for role in ("worker", "tasks"):
        assert f"No {role} process" in fleet.command("health", role).stderr

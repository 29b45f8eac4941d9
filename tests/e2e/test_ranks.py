"""`slackwater serve` with several ranks, as real processes, on a tiny model of Kimi K2.5's kind."""

import base64
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import sqlalchemy as sa

from slackwater.store import Store
from slackwater.store.tables import items
from tests.engine import kimi
from tests.support.services import free_port, wait_for
from tests.support.serving import MODEL, Serve, gone, slackwater

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"tide": {"enum": ["high", "low"]}}, "required": ["tide"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    kimi.save_tiny_kimi(folder := tmp_path_factory.mktemp("kimi"))
    return str(folder)


def serve(folder, model, *flags, **options):
    folder.mkdir(exist_ok=True)
    return Serve(folder, "--model", model, "--device", "cpu", "--cpu-dtype", "float32", *flags, **options)


def chat(content, **fields):
    plain = {"temperature": 0, "max_tokens": 12, "chat_template_kwargs": {"thinking": False}}
    return {"messages": [{"role": "user", "content": content}]} | plain | fields


def samples():
    file = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 150, 3), np.uint8)).save(file, "png")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    strict = {"name": "tide", "schema": SCHEMA | {"additionalProperties": False}}
    return [
        chat("The tide turns. " * 30, ignore_eos=True),
        chat([image, {"type": "text", "text": "Which tide?"}], ignore_eos=True),
        chat("Which tide?", max_tokens=60, response_format={"type": "json_schema", "json_schema": strict}),
    ]


def answers(server, model):
    """Each sample live, streamed and queued, which must agree."""
    live = []
    for body in samples():
        reply = server.request("POST", "/v1/chat/completions", json=body | {"model": model}).raise_for_status().json()
        live.append(reply["choices"][0]["message"]["content"])
        stream = server.request("POST", "/v1/chat/completions", json=body | {"model": model, "stream": True}).text
        chunks = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
        assert "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks) == live[-1]
    queued = [each["result"] for each in responses(server, model, server.submit(samples(), model))]
    assert [each["response"] for each in queued] == [*live[:2], json.loads(live[2])]
    assert queued[0]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    return live


def responses(server, model, batch):
    return wait_for(lambda: server.run({"request_id": batch}, model).json()["result"].get("responses"), 200)


@pytest.fixture(scope="module")
def one_ranks_answers(model, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("one"), model) as server:
        server.start()
        return answers(server, model)


@pytest.fixture(scope="module")
def two_ranks(model, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("two"), model, "--tensor-parallel", "2", "--expert-parallel") as server:
        server.start()
        yield server


def test_two_ranks_answer_live_streamed_and_queued_alike(two_ranks, model):
    assert json.loads(answers(two_ranks, model)[2])["tide"] in ("high", "low")
    assert len(two_ranks.ranks()) == 2


def test_two_and_four_ranks_answer_as_one_does(two_ranks, model, one_ranks_answers, tmp_path, postgres):
    assert answers(two_ranks, model) == one_ranks_answers
    with postgres.database() as url, serve(tmp_path, model, "--tensor-parallel", "4", "--database-url", url) as server:
        server.start()
        assert answers(server, model) == one_ranks_answers
        ranks = server.ranks()
        server.process.terminate()
        assert server.process.wait(60) == 0 and len(ranks) == 4 and all(map(gone, ranks))
        assert "ERROR" not in server.output


def interrupt_a_batch(server, model, victim, how, ranks):
    """Signal a rank while a batch and a live request run. `ranks` lists every rank's process."""
    requests = [chat(f"Tide {number}.", max_tokens=4 + 4 * number, ignore_eos=True) for number in range(24)]
    server.steer(max_queued=None, slack=0)
    expected = [each["result"]["response"] for each in responses(server, model, server.submit(requests, model))]
    before, endless = ranks(), chat("Go on.", max_tokens=9000, ignore_eos=True, stream=True, model=model)
    server.steer(max_queued=2)
    with Store(f"sqlite:///{server.data_dir}/slackwater.db") as store:
        batch = server.submit(requests, model)
        wait_for(lambda: server.request("GET", f"/admin/batches/{batch}").json()["progress"]["succeeded"])
        with server.stream("/v1/chat/completions", endless) as live:
            next(lines := live.iter_lines())
            wait_for(store.overview.leased)
            before[victim].send_signal(how)
            assert "try again" in "".join(lines)
        server.steer(max_queued=None)
        wait_for(lambda: all(map(gone, before)), 60)
        wait_for(lambda: not store.overview.leased())
        assert server.request("GET", f"/admin/batches/{batch}").json()["progress"]["pending"]
        with store.database.read() as connection:
            assert connection.scalar(sa.select(sa.func.max(items.c.crashes))) == 0
    results = responses(server, model, batch)
    assert [each["result"]["response"] for each in results] == expected
    assert len(ranks()) == len(before)


@pytest.mark.parametrize(
    ("victim", "how", "cause"),
    [
        (1, signal.SIGKILL, "Rank 1 has (exited|gone)"),
        pytest.param(0, signal.SIGKILL, "Rank 0 has (exited|gone)", marks=pytest.mark.slow),
        pytest.param(1, signal.SIGSTOP, "Rank 1 has stopped answering|no progress for 10 s", marks=pytest.mark.slow),
        pytest.param(0, signal.SIGSTOP, "Rank 0 has stopped answering|no progress for 10 s", marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_restarts_the_replica_and_costs_no_item_an_attempt(two_ranks, model, victim, how, cause):
    logged = len(two_ranks.output)
    interrupt_a_batch(two_ranks, model, victim, how, two_ranks.ranks)
    assert re.search(cause, two_ranks.output[logged:])


def test_a_rank_that_freezes_while_idle_is_found(two_ranks, model):
    before = two_ranks.ranks()
    before[1].suspend()
    wait_for(lambda: all(map(gone, before)), 30)
    wait_for(lambda: two_ranks.run(chat("Back?"), model).is_success, 200)


@contextmanager
def second_host():
    """Yields the address of this host, and the flags and the command prefix for another.

    That is a network namespace at the end of a link of its own, or another loopback address where none can be made.
    """
    name, network = f"slackwater{os.getpid() % 10**4}", f"198.18.{os.getpid() % 250}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        yield "127.0.0.1", ["--worker-host", "127.0.0.2"], []
        return
    try:
        for command in (
            f"link add {name} type veth peer name link0 netns {name}",
            f"address add {network}.1/30 dev {name}",
            f"link set {name} up",
            f"-netns {name} address add {network}.2/30 dev link0",
            f"-netns {name} link set link0 up",
            f"-netns {name} link set lo up",
        ):
            subprocess.run(["ip", *command.split()], check=True)
        yield f"{network}.1", [], ["ip", "netns", "exec", name]
    finally:
        subprocess.run(["ip", "link", "delete", name], capture_output=True)
        subprocess.run(["ip", "netns", "delete", name], check=True)


def test_ranks_on_two_hosts_answer_as_one_does_and_recover_together(model, one_ranks_answers, tmp_path):
    with second_host() as (address, own_flags, under), ExitStack() as stack:
        flags = ["--tensor-parallel", "2", "--nnodes", "2", "--master-addr", address, "--master-port", str(free_port())]
        first = stack.enter_context(serve(tmp_path / "0", model, *flags))
        second = stack.enter_context(serve(tmp_path / "1", model, *flags, "--node-rank", "1", *own_flags, under=under))
        second.launch()
        first.start()
        assert answers(first, model) == one_ranks_answers and not any(second.data_dir.glob("*.db"))
        for victim, how in ((1, signal.SIGSTOP), (0, signal.SIGKILL)):
            interrupt_a_batch(first, model, victim, how, lambda: first.ranks() + second.ranks())
        (rank,) = second.ranks()
        second.process.terminate()
        assert second.process.wait(60) == 0 and gone(rank)


def test_torchrun_can_start_the_hosts(model, one_ranks_answers, tmp_path):
    ports = (free_port() for _ in count())
    port = next(first for first, second in pairwise(ports) if second == first + 1)  # The ranks meet at the second.
    torchrun = [Path(sys.executable).with_name("torchrun"), "--no-python", "--nproc-per-node", "1", "--nnodes", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", str(port)]
    with ExitStack() as stack:
        hosts = []
        for number in "01":
            under = [*torchrun, "--node-rank", number]
            hosts.append(stack.enter_context(serve(tmp_path / number, model, "--tensor-parallel", "2", under=under)))
            stack.callback(lambda host=hosts[-1]: (host.process.terminate(), host.process.wait(60)))
        hosts[1].launch()
        hosts[0].start()
        assert answers(hosts[0], model) == one_ranks_answers
        assert [len(host.ranks()) for host in hosts] == [1, 1]


def test_a_number_that_does_not_divide_the_model_is_refused_at_once(tmp_path):
    done = slackwater("serve", "--data-dir", tmp_path, "--port", 0, "--model", MODEL, "--tensor-parallel", 2)
    assert done.returncode == 1 and "9 attention heads" in done.stderr and "to 1, 3 or 9" in done.stderr
    assert "Loading" not in done.stderr

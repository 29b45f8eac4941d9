"""How `slackwater serve` starts, keeps and ends its processes, run from a wheel outside the checkout."""

import os
import shutil
import signal
import site
import stat
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from slackwater.core.settings import Settings
from slackwater.store import Store
from tests.support.services import wait_for
from tests.support.serving import Serve, gone, slackwater

ROLES = {"gateway", "worker", "engine", "tasks", "loader"}
QUESTION = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 12}
LONG = {"prompt": "Count.", "max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with the wheel in it. It borrows this one's libraries, but not its editable install."""
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(Path(__file__).parents[2], folder / "source", ignore=left_out)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    alone = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *alone, "--no-build-isolation", "--wheel-dir", folder, source], check=True)
    shutil.rmtree(source)
    venv.create(folder / "venv", symlinks=True)
    subprocess.run([*pip, "--python", folder / "venv", "install", *alone, *folder.glob("*.whl")], check=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    # Numba's cache holds for a source file of the same size and time, which saves compiling every kernel again.
    ours, theirs = Path(__file__).parents[2] / "kernels/cpu", packages / "slackwater/kernels/cpu"
    for file in theirs.glob("*.py"):
        shutil.copystat(ours / file.name, file)
    (theirs / "__pycache__").mkdir(exist_ok=True)
    for file in ours.glob("__pycache__/*.nb[ic]"):
        shutil.copy(file, theirs / "__pycache__")
    return folder / "venv/bin/slackwater"


@pytest.fixture(scope="module")
def shared_server(installed, tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("serve"), program=installed) as server:
        yield server


@pytest.fixture
def server(shared_server):
    if shared_server.process is None or shared_server.process.poll() is not None:
        shared_server.start()
    return shared_server


def start_long_item(server):
    request_id = server.submit([LONG])
    wait_for(lambda: server.run({"request_id": request_id}).json()["result"].get("status") == "running")
    return request_id


def test_the_wheel_migrates_a_new_database_and_answers_a_queued_request(server):
    assert "Paris" in server.responses(server.submit([QUESTION]))[0]["result"]["response"]
    assert "WARNING" not in server.output
    assert [server.request("GET", f"/dashboard{path}").status_code for path in ("", "/pages/keys.js")] == [200, 200]


def test_the_admin_key_is_saved_for_its_owner_alone_and_is_in_no_command_line(server):
    saved = server.data_dir / "admin.key"
    assert (saved.read_text().strip(), stat.S_IMODE(saved.stat().st_mode)) == (server.key, 0o600)
    assert not any(server.key in " ".join(child.cmdline()) for child in server.children().values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory maps")
def test_only_the_engine_loads_torch(server):
    def has_torch(process):
        return any("libtorch" in mapped.path for mapped in process.memory_maps())

    assert {role: has_torch(child) for role, child in server.children().items()} == {
        role: role == "engine" for role in ROLES
    }


def test_a_second_serve_on_the_same_data_is_refused(server):
    second = slackwater("serve", "--port", 0, "--data-dir", server.data_dir)
    assert (second.returncode, second.stderr.count("\n")) == (1, 1)
    assert "Another Slackwater" in second.stderr


def test_a_crashed_gateway_and_tasks_process_are_restarted(server, receiver):
    for role in ("gateway", "tasks"):
        server.children()[role].kill()
    wait_for(lambda: server.output.count("is running again") == 2)
    server.submit([QUESTION], webhook_url=receiver.url)
    assert receiver.wait("batch.succeeded")


@pytest.mark.parametrize(
    ("role", "fault"),
    [
        ("engine", signal.SIGKILL),
        pytest.param("worker", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("engine", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
    ids=["engine dies", "worker dies", "engine hangs"],
)
def test_after_a_fault_a_worker_and_its_engine_are_replaced_and_the_item_finishes(server, role, fault):
    request_id, before = start_long_item(server), server.children()
    before[role].send_signal(fault)
    wait_for(lambda: gone(before["engine"]) and gone(before["worker"]))
    assert server.responses(request_id)[0]["result"]["usage"]["completion_tokens"] == 60
    assert server.children().keys() == ROLES


@pytest.mark.parametrize(
    "stop_signal",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)],
    ids=["ctrl-c", "service manager"],
)
def test_a_signal_to_the_whole_group_stops_everything_and_gives_items_back(server, stop_signal):
    request_id, children = start_long_item(server), server.children().values()
    heard = len(server.output)
    os.killpg(server.process.pid, stop_signal)
    assert server.process.wait(60) == 0
    assert all(map(gone, children))
    assert "Traceback" not in server.output[heard:]
    assert "WARNING" not in server.output[heard:]
    with Store.open(Settings(data_dir=server.data_dir)) as store:
        assert (store.workers.live(), store.queue.release_dead_leases()) == ([], 0)
        account = store.keys.authenticate(server.key).account
        assert store.batches.cancel(account, request_id).cancelled == 1


@pytest.mark.slow
def test_a_supervisor_killed_while_the_engine_loads_leaves_no_orphan(tmp_path):
    with Serve(tmp_path) as server:
        server.launch()
        wait_for(lambda: server.children().keys() == ROLES)
        children = server.children().values()
        server.process.kill()
        assert wait_for(lambda: all(map(gone, children)))

"""docker-compose.yml without an engine: Compose reads it, and its commands run as plain processes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import redis

from slackwater.cli.replicas import plan_replicas
from slackwater.core.config import load_settings
from slackwater.store import Store
from tests.fleet.processes import ADMIN_KEY, AI, Fleet
from tests.support.services import Postgres, free_port, program, wait_for
from tests.support.serving import MODEL, SLACKWATER, START_S, environment

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "p@ss/word", "REDIS_PASSWORD": "letters123", "SLACKWATER_ADMIN_KEY": ADMIN_KEY}
READY = {"gateway": "gateway is ready", "worker": "is ready", "tasks": "tasks are running"}


def compose_config(*flags, **variables):
    command = [program("docker-compose"), "--env-file", "/dev/null", *flags, "config", "--format", "json"]
    given = {name: value for name, value in environment().items() if name not in SECRETS} | variables
    return subprocess.run(command, cwd=ROOT, env=given, capture_output=True, text=True)


def test_the_file_is_refused_without_each_secret():
    for missing in SECRETS:
        done = compose_config(**{name: value for name, value in SECRETS.items() if name != missing})
        assert (done.returncode != 0, missing in done.stderr) == (True, True)


def test_the_gpu_profile_adds_a_worker_that_reserves_the_gpus():
    plain, with_gpu = (
        json.loads(compose_config(*flags, **SECRETS).stdout)["services"] for flags in ([], ["--profile", "gpu"])
    )
    assert with_gpu.keys() - plain.keys() == {"worker-gpu"}
    assert with_gpu["worker-gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert [name for name, service in with_gpu.items() if "healthcheck" not in service] == ["migrate"]


def test_each_layouts_profile_gives_settings_that_a_worker_accepts():
    given = {"SLACKWATER_MASTER_ADDR": "127.0.0.1", **SECRETS}
    services = json.loads(compose_config("--profile", "*", **given).stdout)["services"]
    layouts = {}
    for name, service in services.items():
        if "profiles" in service:
            settings = load_settings({}, service["environment"])
            (replica,) = plan_replicas(settings, "host")
            devices = replica.rank_devices or (replica.device,)
            hosts = f"{settings.node_rank} of {settings.nnodes}"
            layouts[name] = *service["profiles"], devices, settings.expert_parallel, hosts, settings.role
            assert service["deploy"] == services["worker-gpu"]["deploy"]
            assert (service.get("ipc") == "host") == (settings.tensor_parallel > 1)
            assert (service.get("network_mode") == "host") == (settings.nnodes > 1)
            has_worker = [bool(settings.database_url), "healthcheck" in service, "depends_on" in service]
            assert has_worker == [not settings.node_rank] * 3
    assert layouts == {
        "worker-gpu": ("gpu", ("cuda:0",), False, "0 of 1", "both"),
        "worker-tensor-parallel": ("tensor-parallel", ("cuda:0", "cuda:1"), False, "0 of 1", "both"),
        "worker-expert-parallel": ("expert-parallel", ("cuda:0", "cuda:1"), True, "0 of 1", "both"),
        "worker-multi-host": ("multi-host", ("cuda:0",), False, "0 of 2", "both"),
        "ranks": ("ranks", ("cuda:0",), False, "1 of 2", "both"),
        "worker-prefill": ("disaggregated", ("cuda:0",), False, "0 of 1", "prefill"),
        "worker-decode": ("disaggregated", ("cuda:1",), False, "0 of 1", "decode"),
    }
    assert [name for name, service in services.items() if "ports" in service] == ["gateway"]


@pytest.mark.slow
def test_the_multi_host_workers_database_url_opens_a_unix_socket():
    services = json.loads(compose_config("--profile", "multi-host", **SECRETS).stdout)["services"]
    worker = services["worker-multi-host"]
    (shared,) = (volume for volume in worker["volumes"] if volume in services["postgres"]["volumes"])

    class WithSocket(Postgres):
        def command(self):
            return [*super().command(), "-k", self.folder]

    with WithSocket() as postgres:
        url = worker["environment"]["SLACKWATER_DATABASE_URL"].replace("slackwater", "postgres")
        with Store(url.replace(shared["target"], f"{postgres.folder}&port={postgres.port}")) as store:
            assert store.schema().found is None


@pytest.mark.slow
def test_the_files_commands_and_environment_make_a_working_fleet(tmp_path, redis_server, receiver):
    services = json.loads(compose_config(**SECRETS, SLACKWATER_ALIAS=f"chat={MODEL}").stdout)["services"]
    assert re.search(r'^ENTRYPOINT \["slackwater"\]$', (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    with redis.Redis.from_url(redis_server.url) as client:
        client.config_set("requirepass", services["redis"]["command"][-1])
    port = free_port()

    with Postgres() as postgres, Fleet(tmp_path) as fleet:
        require_password(postgres, **services["postgres"]["environment"])
        fleet.settings = {}

        def variables(service):
            """The service's own, with loopback in place of the containers' network."""
            given = json.dumps(services[service]["environment"])
            given = given.replace("@postgres:5432", f"@127.0.0.1:{postgres.port}").replace("0.0.0.0", "127.0.0.1")
            given = given.replace("@redis:6379", f"@127.0.0.1:{redis_server.port}").replace('"8480"', f'"{port}"')
            return environment(SLACKWATER_DATA_DIR=tmp_path / service) | json.loads(given)

        def healthy(service):
            _, name, *arguments = services[service]["healthcheck"]["test"]
            command = [{"python": sys.executable, "slackwater": SLACKWATER}[name], *arguments]
            return subprocess.run(command, env=variables(service), capture_output=True).returncode == 0

        subprocess.run([SLACKWATER, *services["migrate"]["command"]], env=variables("migrate"), check=True)
        assert not any(map(healthy, READY))
        members = {
            name: fleet.launch(name, [SLACKWATER, *services[name]["command"]], ready_text, variables(name))
            for name, ready_text in READY.items()
        }
        for name, member in members.items():
            member.wait(START_S)
            wait_for(lambda name=name: healthy(name))

        url, question = f"http://127.0.0.1:{port}", {"prompt": "What is the capital of France?", "temperature": 0}
        fleet.http.patch(f"{url}/admin/models/chat/controls", json={"gate_close": 1}).raise_for_status()
        fleet.http.post(f"{url}{AI}/run/chat", json=question | {"queueRequest": True, "webhook_url": receiver.url})
        poll = {"request_id": receiver.wait("batch.succeeded")[0].event["payload"]["requestId"]}
        assert "Paris" in fleet.http.post(f"{url}{AI}/run/chat", json=poll).text
        assert "Paris" in fleet.http.post(f"{url}{AI}/run/chat", json=question).text

        subprocess.run([SLACKWATER, "drain"], env=variables("worker"), check=True, timeout=60)
        assert members["worker"].process.wait(60) == 0
        assert not any('"warning"' in member.log.read_text() for member in members.values())


def require_password(postgres, POSTGRES_USER, POSTGRES_PASSWORD):
    """What the postgres image does with these variables."""
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {POSTGRES_USER} LOGIN PASSWORD '{POSTGRES_PASSWORD}'")
        connection.execute(f"CREATE DATABASE {POSTGRES_USER} OWNER {POSTGRES_USER}")
        (postgres.folder / "data/pg_hba.conf").write_text(f"host all {POSTGRES_USER} 127.0.0.1/32 scram-sha-256\n")
        connection.execute("SELECT pg_reload_conf()")

"""Runs today's code over a copy of a store that 73b6fa9 left, as if it had been stopped a quarter of an hour ago.

The release's answers were recorded with these same functions, so the tests compare like with like.
"""

import json
import math
import re
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path

import psycopg
import pytest
from typer.testing import CliRunner

from slackwater.app import gateway
from slackwater.app.main import create_app
from slackwater.cli.main import app
from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.workers.tasks import broker
from tests.support.services import Receiver, wait_for
from tests.support.sites import Site, serving

DATA = Path(__file__).parent / "73b6fa9"
DOWNTIME_S = 900
MODELS = {
    "m": {"vision": True, "reasoning": True},
    "e": {"task": "embed"},
    "r": {"task": "rerank"},
    "samples": {},
}

# Columns of 73b6fa9's schema. They are changed before the store is opened, so no later migration affects these lists.
_TIMES = {
    "accounts": "created_at",
    "activity": "at",
    "admin_actions": "at",
    "api_keys": "created_at expires_at revoked_at",
    "attempts": "at",
    "batches": "staged_at created_at started_at ended_at deadline validated_at",
    "deliveries": "due_at offered_at",
    "endpoints": "created_at old_secret_until updated_at",
    "events": "created_at",
    "files": "created_at expires_at",
    "items": "claimed_at",
    "latencies": "at",
    "models": "created_at",
    "sessions": "expires_at",
    "task_loops": "expires_at",
    "workers": "expires_at",
}
_URLS = {"batches": "webhook_url", "deliveries": "url", "endpoints": "url", "workers": "url"}
_YEAR_S = 366 * 86400


def kind_of(database_url):
    return database_url.partition(":")[0]


def recorded(database_url, name):
    return json.loads((DATA / kind_of(database_url) / f"{name}.json").read_text(encoding="utf-8"))


def connect(database_url):
    if kind_of(database_url) == "sqlite":
        return closing(sqlite3.connect(database_url.removeprefix("sqlite:///"), isolation_level=None, timeout=30))
    return psycopg.connect(database_url, autocommit=True)


def restore(database_url):
    """Fills an empty database with the release's rows, unchanged."""
    if kind_of(database_url) == "sqlite":
        shutil.copyfile(DATA / "sqlite" / "slackwater.db", database_url.removeprefix("sqlite:///"))
    else:
        with connect(database_url) as database:
            database.execute((DATA / "postgresql" / "dump.sql").read_text(encoding="utf-8"))


class Installation(Site):
    """A gateway over the restored store. Every stored time is moved forward, and every URL points at `receiver`."""

    def __init__(self, database_url, folder, stack):
        self.facts, self.stack = recorded(database_url, "facts"), stack
        self.receiver = stack.enter_context(Receiver())
        self.origin = self.receiver.url.removesuffix("/hook")
        self.stopped_at = int(time.time()) - DOWNTIME_S
        restore(database_url)
        with connect(database_url) as database:
            for table, columns in _TIMES.items():
                moved = (f"{name} = {name} + {self.stopped_at - self.facts['stopped_at']}" for name in columns.split())
                database.execute(f"UPDATE {table} SET {', '.join(moved)}")
            for table, name in _URLS.items():
                database.execute(
                    f"UPDATE {table} SET {name} = replace({name}, '{self.facts['origin']}', '{self.origin}')"
                )
        self.settings = Settings(data_dir=folder, database_url=database_url, webhook_allow=("127.0.0.1",))
        self.store = stack.enter_context(Store.open(self.settings))
        self.url = f"http://127.0.0.1:{stack.enter_context(serving(create_app(self.settings, self.store)))}"
        self.clients = {who: self.client(secret) for who, secret in self.facts["keys"].items()}
        self.clients["session"] = self.client(None)
        self.clients["session"].cookies.update(self.facts["cookies"])
        self.http, self.admin = self.clients["alice"], self.clients["admin"]

    def ask(self, question):
        """A question is "WHO METHOD PATH", and for a POST also an Idempotency-Key and a JSON body."""
        who, method, path, *rest = question.split(" ", 4)
        body = {"headers": {"idempotency-key": rest[0]}, "content": rest[1]} if rest else {}
        response = self.clients[who].request(method, path, **body)
        if response.headers["content-type"] == "application/json":
            return {"status": response.status_code, "body": self.portable(response.json())}
        return {"status": response.status_code, "lines": self.portable(response.text.splitlines())}

    def portable(self, value):
        """The value without what differs between runs: times count from the stop, and the receiver has no port."""
        if isinstance(value, dict):
            return {key: self.portable(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.portable(each) for each in value]
        if isinstance(value, str):
            if re.fullmatch(r"\d{4}-\d\d-\d\dT.*Z", value):
                return f"ISO {self.portable(datetime.fromisoformat(value).timestamp())}"
            if value.startswith('{"') and value.endswith("}"):
                return {"JSON": self.portable(json.loads(value))}
            return value.replace(self.origin, "RECEIVER")
        if isinstance(value, int | float):
            for unit, seconds in (("s", value), ("ms", value / 1000)):
                if self.stopped_at + DOWNTIME_S <= seconds <= time.time() + 1:
                    return f"now in {unit}"
                if abs(seconds - self.stopped_at) < _YEAR_S:
                    return f"stop{math.floor(seconds) - self.stopped_at:+} in {unit}"
        return value

    def finish_batches(self):
        """Runs workers until no batch is open. Returns the prompts that ran."""
        backends = [
            self.worker(name=name, model=name, slots=16, **capabilities) for name, capabilities in MODELS.items()
        ]
        for backend in backends:
            backend.release()
        wait_for(lambda: not self.get("batches", status="open"))
        return sorted(prompt for backend in backends for prompt in backend.prompts)

    def finish(self):
        """The same, and runs the tasks until no delivery is due."""
        self.tasks()
        prompts = self.finish_batches()
        with connect(self.settings.database_url) as database:
            wait_for(lambda: not database.execute("SELECT 1 FROM deliveries WHERE due_at IS NOT NULL").fetchall())
        return prompts

    def webhooks(self):
        """What the receiver got. Each post is checked against every secret that should sign it."""
        posts = []
        for post in self.receiver.posts:
            for secret in self.facts["secrets"][post.path]:
                if secret.startswith("whsec_"):
                    post.verify(secret)
                else:
                    assert post.headers["authorization"] == f"Bearer {secret}"
            event = post.event.get("body", post.event)
            batch = event["payload"]["requestId"] if "payload" in event else event["data"]["id"]
            old_id = post.headers.get("webhook-id") if post.headers.get("webhook-id") in self.facts["pending"] else None
            posts.append((f"{post.path} {event['type']} {batch}", {"id": old_id, "body": self.portable(post.event)}))
        assert len(dict(posts)) == len(posts), "an event was delivered twice"
        return dict(sorted(posts))

    def resume_jobs(self):
        """Gives each interrupted `slackwater run` its command again. Returns the exit statuses and output files."""
        folder = self.settings.data_dir
        shutil.copytree(DATA / "jobs", folder / "jobs")
        for job in (folder / "jobs").iterdir():
            shutil.copytree(job / "input", folder, dirs_exist_ok=True)
            with connect(f"sqlite:///{job / 'job.db'}") as database:
                database.execute("UPDATE facts SET value = ? WHERE name = 'server'", [json.dumps(self.url)])
        variables = {"URL": self.url, "API_KEY": self.facts["keys"]["alice"], "DATA_DIR": str(folder)}
        environment = {f"SLACKWATER_{name}": value for name, value in variables.items()}

        def invoke(*arguments):
            return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)

        def listed():
            return {job["id"]: job for job in json.loads(invoke("batches", "jobs", "--json").stdout)}

        found = {"jobs": listed()}
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr("signal.signal", lambda *_: None)
            for command in self.facts["jobs"]:
                status = invoke(*command).exit_code
                lines = Path(command[command.index("-o") + 1]).read_text(encoding="utf-8").splitlines()
                found[" ".join(command)] = {"status": status, "lines": self.portable(lines)}
        # A command that did not find its job, or submitted a row again, would add to this list.
        return found | {"afterwards": sorted([name, job["state"], *job["batches"]] for name, job in listed().items())}


@contextmanager
def opened(database_url, folder, *, validating=True):
    """Without `validating` the gateway leaves a half-validated OpenAI batch alone, so that nothing changes."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(gateway, "TAKE_OVER_EVERY_S", 0.1 if validating else 3600)
        patch.setattr(broker, "BYPASS_S", 0)  # Celery takes seconds to stop while deliveries bypass it.
        yield Installation(database_url, folder, stack)


def differences(then, now, at=""):
    """How today's value differs from the recorded one. A key that was added since is no difference."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now[key], f"{at}/{key}") if key in now else [f"{at}/{key} is gone"]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{at}/{index}")
    elif then != now:
        yield f"{at} was {then!r} and is {now!r}"

"""Made everything in 73b6fa9/. It need only run at that commit, and is not kept up to date.

    git checkout 73b6fa9
    git checkout COMMIT -- tests/release  # the commit that added this file
    python -m tests.release.make_data

The keys and secrets in the data were made for it, and open nothing else.
"""

import json
import re
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from unittest.mock import patch

import msgspec

from slackwater.core.activity import Timing
from slackwater.core.events import ENDPOINT_EVENTS
from slackwater.core.models import Abilities, Device, ModelInfo
from slackwater.core.settings import Settings
from slackwater.protocol.internal import encode_call, encode_frame
from slackwater.store.codec import encode_outcome, encode_request
from slackwater.store.types import NewItem
from tests.app.conftest import Site
from tests.pictures import image_part, picture
from tests.release import samples, surface
from tests.release.installation import DATA, MODELS, connect, kind_of, opened
from tests.services import Postgres, Receiver, Reply, wait_for
from tests.serving import SLACKWATER, environment

ACCOUNT = "/client/v4/accounts/any"
OWN_SECRET = "whsec_" + "c2xhY2t3YXRlciB0ZXN0IGRhdGEgb25seSEh"
TOOL = {"name": "weather", "description": "The weather in a city.", "parameters": {"type": "object"}}
TOOL_CALL = '<think>Look it up.</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
JOBS = {
    "prompts.csv": (
        "id,body\n1,row one\n2,!fail\n3,row three\n4,!block row four\n5,\n6,!block row six\n",
        ["-o", "prompts-out.csv", "--prompt", "{body}", "--system", "Be brief.", "--model", "m", "--batch-rows", "2"],
        4,
    ),
    "texts.csv": ("body\nrow to embed\n!block\n", ["-o", "texts-out.jsonl", "--embed", "body", "--model", "e"], 1),
    "lines.jsonl": (
        '{"prompt": "row as a line"}\n{"prompt": "!block row as a line"}\n',
        ["-o", "lines-out.jsonl", "--model", "m"],
        1,
    ),
}


def write(path, table):
    """JSON with one entry on each line."""
    entries = (f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


def write_bytes():
    groups = {
        "request": (samples.REQUESTS, encode_request),
        "outcome": (samples.OUTCOMES, lambda outcome: encode_outcome(outcome)[1]),
        "call": (samples.CALLS, encode_call),
        "frame": (samples.FRAMES, encode_frame),
    }
    found = {f"{group}: {name}": encode(each) for group, (of, encode) in groups.items() for name, each in of.items()}
    singles = {name: getattr(samples, name.upper()) for name in ("controls", "prices", "abilities", "snapshot")}
    found |= {name: msgspec.json.encode(value) for name, value in singles.items()}
    write(
        DATA / "bytes.json",
        {name: body.decode("latin-1").encode("unicode_escape").decode() for name, body in found.items()},
    )

    seen, changed = set(), set()

    def visit(value):
        for field in fields(value) if is_dataclass(value) else ():
            seen.add((type(value), field.name))
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if getattr(value, field.name) != default:
                changed.add((type(value), field.name))
            visit(getattr(value, field.name))
        for each in value if isinstance(value, tuple) else ():
            visit(each)

    visit((*samples.REQUESTS.values(), *samples.OUTCOMES.values(), *singles.values()))
    assert seen == changed, seen - changed
    visit(tuple(samples.FRAMES.values()))
    assert seen == changed, seen - changed


class Maker:
    def __init__(self, site, receiver):
        self.site, self.store, self.receiver = site, site.store, receiver
        self.origin = receiver.url.removesuffix("/hook")
        self.facts = {"origin": self.origin, "keys": {"admin": site.admin_key, "alice": site.secret}, "jobs": []}
        self.repeats, self.responses = [], []

    def post(self, path, body=None, *, again=None):
        """With `again`, an Idempotency-Key, the tests repeat the request."""
        content, headers = json.dumps(body or {}), {"idempotency-key": again} if again else {}
        response = self.site.http.post(path, content=content, headers=headers)
        assert response.is_success, response.text
        if again:
            self.repeats.append(f"alice POST {path} {again} {content}")
        return response.json()

    def submit(self, *requests, model="m", again=None, **beside):
        requests = [{"prompt": each} if isinstance(each, str) else each for each in requests]
        path = f"{self.site.ai}/run/{model}?queueRequest=true"
        return self.post(path, {"requests": requests, **beside}, again=again)["result"]["request_id"]

    def openai_batch(self, endpoint, *bodies, window="24h", again=None, **beside):
        lines = (json.dumps({"custom_id": f"line-{n}", "url": endpoint, "body": body}) for n, body in enumerate(bodies))
        form = {"files": {"file": ("entrée.jsonl", "\n".join(lines))}, "data": {"purpose": "batch"}}
        file = self.site.http.post("/v1/files", **form).raise_for_status().json()["id"]
        body = {"input_file_id": file, "endpoint": endpoint, "completion_window": window, **beside}
        return self.post("/v1/batches", body, again=again)["id"]

    def respond(self, text, *, again=None, **beside):
        body = {"model": "m", "input": text, "background": True, **beside}
        self.responses.append(self.post("/v1/responses", body, again=again)["id"])
        return self.responses[-1]

    def drained(self):
        wait_for(lambda: not self.site.get("batches", status="open"))

    def set_up(self):
        site, store, secrets = self.site, self.store, {}
        for name, abilities in MODELS.items():
            store.catalogue.register(ModelInfo(name, 8192, Abilities(**abilities)))
        store.catalogue.register(ModelInfo("attached", 512, samples.ABILITIES))
        store.catalogue.set_aliases({site.alias: "m", "e-cls": "e"}, pooling={"e-cls": "cls"})
        wait_for(lambda: len(site.http.get("/v1/models").json()["data"]) == 7)
        controls, prices = msgspec.to_builtins((samples.CONTROLS, samples.PRICES))
        site.admin.patch("/admin/models/attached/controls", json=controls).raise_for_status()
        site.admin.put("/admin/models/m/prices", json=prices).raise_for_status()
        rules = {"name": "limited", "expires_at": time.time() + 30 * 86400, "models": ["m"], "tier": "flex"}
        rules |= {"requests_per_minute": 60, "tokens_per_minute": 9000, "token_budget": 10**6, "max_queued_items": 50}
        for who, body in (("bob", {"account": "bob", **rules}), ("revoked", {"account": "alice"})):
            made = site.admin.post("/admin/keys", json=body).raise_for_status().json()
            self.facts["keys"][who] = made["secret"]
        site.admin.post(f"/admin/keys/{made['key']['id']}/revoke").raise_for_status()
        self.facts["cookies"] = dict(site.client(site.admin_key).post("/admin/session").raise_for_status().cookies)

        # The receiver is down at /all until the tests run, so every type of event has a pending delivery.
        self.receiver.respond = lambda post: Reply({"/ok": 200, "/gone": 410}.get(post.path, 503), body=b"said \xff")
        for name, types in (("gone", ["batch.completed"]), ("all", list(ENDPOINT_EVENTS))):
            body = {"name": name, "url": f"{self.origin}/{name}", "event_types": types}
            self.endpoint = self.post("/v1/webhook_endpoints", body)
            secrets[f"/{name}"] = [self.endpoint["signing_secret"]]
        path = f"/v1/webhook_endpoints/{self.endpoint['id']}"
        self.post(path, {"name": "every event"})
        rotated = self.post(f"{path}/rotate_secret", {"keep_old_secret_active_for_24_hours": True})
        secrets["/all"].append(rotated["signing_secret"])
        for queue, model, enabled, push in (
            ("pulled", "e", True, {}),
            ("pushed", "r", True, {"url": f"{self.origin}/pushed", "token": "queue-token"}),
            ("off", None, False, {}),
        ):
            body = {
                "name": queue,
                "enabled": enabled,
                "source": {"type": "workersAi.model", "model_name": model},
                "destination": {"type": "queues.queue", "queue_id": queue, **push},
                "events": ["batch.queued", "batch.succeeded", "batch.failed"],
            }
            self.post(f"{ACCOUNT}/event_subscriptions/subscriptions", body)
        default = site.http.get("/v1/webhook_secret").json()["signing_secret"]
        self.facts["secrets"] = secrets | {"/pushed": ["queue-token"], "/own": [OWN_SECRET], "/default": [default]}

    def ended_work(self):
        site, chat = self.site, {"model": "m", "messages": [{"role": "user", "content": "a chat"}]}
        site.run({"prompt": "a sync request"}).raise_for_status()
        site.client(self.facts["keys"]["bob"]).post("/v1/chat/completions", json=chat).raise_for_status()
        content = [{"type": "text", "text": "a picture"}, image_part(picture(size=(4, 4)), detail="low")]
        self.submit(
            {"prompt": "one two", "external_reference": "ré\0f", "logprobs": True, "top_logprobs": 1, "n": 2},
            {"prompt": TOOL_CALL, "tools": [TOOL]},
            {"prompt": '{"a": 1}', "response_format": {"type": "json_object"}},
            {"messages": [{"role": "user", "content": content}]},
            "!fail",
            model=site.alias,
            again="submit",
        )
        self.submit("!fail", webhook_url=f"{self.origin}/ok")
        self.submit({"text": ["a pear", "a river"]}, {"contexts": [{"text": "a"}]}, model="e-cls")
        self.submit({"query": "water", "contexts": [{"text": "a"}, {"text": "river"}], "top_k": 1}, model="r")
        more = {"metadata": {"a": "é"}, "output_expires_after": {"anchor": "created_at", "seconds": 86400}}
        self.openai_batch("/v1/chat/completions", chat, chat | {"n": 0}, again="batch", **more)
        self.openai_batch("/v1/embeddings", {"model": "e", "input": "a pear", "encoding_format": "base64"})
        self.openai_batch("/v1/completions", {"model": "m", "prompt": "a"}, {"prompt": "no model"})
        echoed = {"instructions": "Be brief.", "metadata": {"a": "b"}, "temperature": 0.5, "top_p": 0.9}
        self.respond(TOOL_CALL, again="response", tools=[{"type": "function", **TOOL}], **echoed)
        self.respond("one two three", max_output_tokens=1)
        self.respond("!fail")
        self.post(f"/v1/responses/{self.respond('!block')}/cancel")
        self.openai_batch("/v1/completions", {"model": "m", "prompt": "!block"}, window="1s")
        cancelled = self.submit("done before the cancel", "!block")
        wait_for(lambda: site.poll(cancelled)["progress"]["succeeded"])
        self.post(f"{site.ai}/batches/{cancelled}/cancel")
        cancelled = self.openai_batch("/v1/responses", *({"model": "m", "input": each} for each in ("a", "!block")))
        wait_for(lambda: site.http.get(f"/v1/batches/{cancelled}").json()["request_counts"]["completed"])
        self.post(f"/v1/batches/{cancelled}/cancel")
        self.drained()
        site.http.get("/v1/files").raise_for_status()  # This stores the sizes of result files.
        wait_for(
            lambda: all(each["attempts"] or not each["due_at"] for each in site.get("webhooks/deliveries", limit=200))
        )

    def interrupt_jobs(self, folder):
        variables = {"SLACKWATER_URL": self.site.url, "SLACKWATER_API_KEY": self.site.secret}
        for name, (text, flags, ended) in JOBS.items():
            (folder / name).write_text(text)
            self.facts["jobs"].append(command := ["run", name, *flags])
            before = set(folder.glob("jobs/job-*"))
            env = environment(**variables, SLACKWATER_DATA_DIR=folder)
            with subprocess.Popen([SLACKWATER, *command], cwd=folder, env=env) as process:
                (job,) = wait_for(lambda before=before: set(folder.glob("jobs/job-*")) - before)
                with connect(f"sqlite:///{job / 'job.db'}") as db:
                    wait_for(lambda ended=ended: len(db.execute("SELECT 1 FROM outcomes").fetchall()) == ended)
                time.sleep(1)
                process.send_signal(signal.SIGINT)
            assert process.returncode == 130
            with connect(f"sqlite:///{job / 'job.db'}") as db:
                db.execute("UPDATE facts SET value = replace(value, ?, '/data')", [str(folder)])
                db.execute("VACUUM")
            shutil.copytree(job, DATA / "jobs" / job.name)

    def unfinished_work(self):
        """No worker and no tasks process runs now. The rest is what a `kill -9` of each would leave."""
        site, store = self.site, self.store
        model, device = ModelInfo("samples", 8192), Device("cuda", "GPU-0")
        worker = store.workers.register("killed/0", model, self.origin, device, 30.0, 8)
        requests = samples.REQUESTS
        for pairs in (
            [("chat", "tool calls"), ("text", "failure")],
            [("embed", "vectors"), ("rerank", "scores")],
        ):
            store.ingest.submit(site.key, "samples", [NewItem(requests[name], name) for name, _ in pairs])
            claimed = zip(store.queue.claim(worker, 2), pairs, strict=True)
            store.queue.complete({item.lease: samples.OUTCOMES[name] for item, (_, name) in claimed})
        store.ingest.submit(site.key, "samples", [NewItem(each, name) for name, each in requests.items()])
        store.queue.report_crash([item.lease for item in store.queue.claim(worker, 1)])
        assert len(store.queue.claim(worker, 3)) == 3
        timings = [Timing(False, 0.1, 0.01), Timing(True, 0.2, None)]
        store.history.record(worker, "GPU-0", samples.SNAPSHOT, samples.ACTIVITY, timings)

        self.submit("queued", "!fail", webhook_url=f"{self.origin}/own", webhook_secret=OWN_SECRET)
        self.submit({"text": "queued text"}, model="e", webhook_url=f"{self.origin}/default")
        bob = site.client(self.facts["keys"]["bob"])
        bob.post(f"{site.ai}/run/m?queueRequest=true", json={"prompt": "from bob"}).raise_for_status()
        self.respond("queued response", background_options={"completion_window": "2h"})
        queued = self.openai_batch("/v1/completions", {"model": "m", "prompt": [4, 5], "logprobs": 1})
        wait_for(lambda: site.http.get(f"/v1/batches/{queued}").json()["status"] == "in_progress")
        with patch("slackwater.app.validator.Validator.start"):
            self.openai_batch("/v1/completions", {"model": "m", "prompt": "not yet validated"})
        site.http.delete(f"{site.ai}/batches/{self.submit('deleted')}").raise_for_status()

        def dies():
            yield NewItem(requests["text"])
            raise InterruptedError

        with patch.multiple("slackwater.store.ingest", CHUNK_ROWS=1, abandon=lambda *_: 0), suppress(InterruptedError):
            store.ingest.submit(site.key, "m", dies())
        store.files.append(store.files.begin(site.key.account), 0, b"half an upload", 0)

        site.admin.post(f"/admin/webhooks/endpoints/{self.endpoint['id']}/test").raise_for_status()
        first, _ = self.post(f"{ACCOUNT}/queues/pulled/messages/pull", {"batch_size": 2})["result"]["messages"]
        self.post(f"{ACCOUNT}/queues/pulled/messages/ack", {"acks": [{"lease_id": first["lease_id"]}]})
        ticket, *_ = store.outbox.hand_out(in_flight=20, per_receiver=20, valid_s=3)
        store.outbox.begin(ticket, lease_s=20)
        deliveries = site.get("webhooks/deliveries", limit=200)
        assert len(deliveries) < 150
        self.facts["pending"] = [each["webhook_id"] for each in deliveries if each["due_at"]]

    def questions(self):
        """What to ask before any work runs, and what to ask once it has all ended."""
        site, before, after = self.site, [], []
        admin = "accounts keys models actions batches usage webhooks/endpoints webhooks/deliveries?limit=200"
        before += [f"admin GET /admin/{path}" for path in admin.split()]
        before += ["session GET /admin/accounts", *(f"{who} GET /v1/models" for who in ("alice", "bob", "revoked"))]
        own = "/v1/files /v1/batches /v1/webhook_endpoints /v1/webhook_secret"
        own += f" {site.ai}/batches?limit=100 {ACCOUNT}/event_subscriptions/subscriptions"
        before += [f"alice GET {path}" for path in own.split()]
        before += [f"alice GET /v1/files/{file['id']}/content" for file in site.http.get("/v1/files").json()["data"]]
        before += [f"alice GET /v1/responses/{each}" for each in self.responses]
        still_open = {batch["id"] for batch in site.get("batches", status="open")}
        for batch in site.get("batches"):
            asked = [f"admin GET /admin/batches/{batch['id']}/{part}" for part in ("items", "results.jsonl")]
            before += asked
            after += asked[1:] * (batch["id"] in still_open)
        for batch in site.http.get("/v1/batches").json()["data"]:
            if batch["status"] in ("validating", "in_progress"):
                after.append(f"alice GET /v1/files/file-{batch['id'].removeprefix('batch_')}-output/content")
        after += [f"alice GET /v1/responses/{self.responses[-1]}", "admin GET /admin/usage"]
        before.append(f'alice POST {ACCOUNT}/queues/pulled/messages/pull - {{"batch_size": 100}}')
        return before + self.repeats, after


def make(new_database, postgres):
    with new_database() as (url, folder), Receiver() as receiver:
        (target := DATA / kind_of(url)).mkdir()
        with ExitStack() as stack:
            site = Site(Settings(data_dir=folder, database_url=url, webhook_allow=("127.0.0.1",)), stack)
            maker = Maker(site, receiver)
            maker.set_up()
            with ExitStack() as processes:
                for name in ("m", "e", "r"):
                    site.worker(processes, name=name, model=name, slots=16, **MODELS[name])
                with patch.object(site, "stack", processes):
                    site.tasks()
                maker.ended_work()
                if kind_of(url) == "sqlite":
                    maker.interrupt_jobs(folder)
            maker.unfinished_work()
            before, after = maker.questions()
        write(target / "facts.json", maker.facts | {"stopped_at": int(time.time()) + 1})
        if kind_of(url) == "sqlite":
            with connect(url) as database:
                database.execute("VACUUM")
            shutil.copyfile(url.removeprefix("sqlite:///"), target / "slackwater.db")
        else:
            dump = subprocess.check_output([postgres.bin / "pg_dump", "--inserts", "--no-owner", url], text=True)
            # Without comments, psql's own commands, and settings that older servers lack.
            lines = (line for line in dump.splitlines() if not re.match(r"$|--|\\|SET \w+_timeout", line))
            (target / "dump.sql").write_text("\n".join(lines) + "\n", encoding="utf-8")

    with new_database() as place, opened(*place, validating=False) as site:
        write(target / "read.json", {question: site.ask(question) for question in before})
        history, (replica,) = site.get("history"), site.get("overview")["replicas"]
        del history["whole"]["at"], replica["tone"], replica["sentence"]
        history = {name: history[name] for name in ("device", "whole", "queued_s", "queued_tokens", "items", "latency")}
        write(target / "dashboard.json", site.portable({"history": history, "replica": replica}))
    with new_database() as place, opened(*place) as site:
        prompts = site.finish()
        write(target / "finished.json", {"prompts": prompts} | {question: site.ask(question) for question in after})
        write(target / "webhooks.json", site.webhooks())
    if kind_of(url) == "sqlite":
        with new_database() as place, opened(*place) as site:
            site.finish()
            write(target / "jobs.json", site.resume_jobs())
        with new_database() as place, opened(*place) as site:
            (DATA / "surface.txt").write_text(surface.as_text(surface.collect(site)), encoding="utf-8")


def main():
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    write_bytes()

    @contextmanager
    def on_sqlite():
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/slackwater.db", Path(folder)

    @contextmanager
    def on_postgresql():
        with tempfile.TemporaryDirectory() as folder, postgres.database() as url:
            yield url, Path(folder)

    with (
        Postgres() as postgres,
        patch("socket.gethostname", lambda: "host"),
        patch("slackwater.workers.reporter.REPORT_S", 3600),
    ):
        make(on_sqlite, postgres)
        make(on_postgresql, postgres)


if __name__ == "__main__":
    main()

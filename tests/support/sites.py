"""A real gateway on loopback, over the real store, with real workers over scripted backends."""

import socket
import threading
from contextlib import contextmanager
from dataclasses import replace

import cloudflare
import httpx
import openai
import uvicorn

from slackwater.app.connection import Connection
from slackwater.app.main import create_app
from slackwater.core.models import ModelInfo
from slackwater.store import Store
from slackwater.workers.tasks import run_tasks
from tests.support.scripted import ScriptedBackend, worker_thread
from tests.support.services import PLAIN_HTTP, wait_for


@contextmanager
def serving(app, client_timeout_s=30):
    http = Connection.with_timeout(client_timeout_s)
    config = uvicorn.Config(app, lifespan="on", http=http, ws="none", log_config=None, timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


class Site:
    """The model `m`, its alias and an ordinary account's key. No worker is up until `worker` starts one."""

    ai = "/client/v4/accounts/any/ai"
    alias = "@cf/moonshotai/kimi-k2.5"
    admin_key = "admin-key-for-tests"

    def __init__(self, settings, stack):
        self.settings, self.stack = settings, stack
        self.store = stack.enter_context(Store.open(settings))
        self.store.catalogue.register(ModelInfo("m", 8192))
        self.store.catalogue.set_aliases({self.alias: "m"})
        self.store.keys.set_admin(self.admin_key)
        self.key, self.secret = self.store.keys.create("alice")
        self.port = stack.enter_context(serving(create_app(settings, self.store), settings.client_timeout_s))
        self.url = f"http://127.0.0.1:{self.port}"
        self.http, self.admin = self.client(self.secret), self.client(self.admin_key)

    def client(self, secret, url=None):
        headers = {"authorization": f"Bearer {secret}"} if secret else {}
        client = httpx.Client(base_url=url or self.url, headers=headers, timeout=60, trust_env=False, verify=PLAIN_HTTP)
        return self.stack.enter_context(client)

    def openai(self, prefix=""):
        http = openai.DefaultHttpxClient(verify=PLAIN_HTTP)
        client = openai.OpenAI(base_url=f"{self.url}{prefix}/v1", api_key=self.secret, max_retries=0, http_client=http)
        return self.stack.enter_context(client)

    def cloudflare(self):
        url, http = f"{self.url}/client/v4", cloudflare.DefaultHttpxClient(verify=PLAIN_HTTP)
        client = cloudflare.Cloudflare(base_url=url, api_token=self.secret, max_retries=0, http_client=http)
        return self.stack.enter_context(client)

    def worker(self, stack=None, name="worker", drain_s=0.1, probe=None, model="m", **script):
        backend = ScriptedBackend(model, **script)
        settings = replace(self.settings, data_dir=self.settings.data_dir / name, drain_s=drain_s)
        backend.outcome = (stack or self.stack).enter_context(worker_thread(settings, self.store, backend, probe))
        return backend

    def tasks(self):
        stop = threading.Event()
        thread = threading.Thread(target=run_tasks, args=(self.settings, self.store, stop))
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(stop.set)

    def get(self, path, **query):
        """From the admin API."""
        return self.admin.get(f"/admin/{path}", params=query).raise_for_status().json()

    def new_key(self, account="alice", **rules):
        """A client with a new key, and that key's id."""
        made = self.admin.post("/admin/keys", json={"account": account, **rules}).raise_for_status().json()
        return self.client(made["secret"]), made["key"]["id"]

    def another_gateway(self, secret=None):
        """A client of a second gateway over the same store."""
        port = self.stack.enter_context(serving(create_app(self.settings, self.store)))
        return self.client(secret or self.secret, f"http://127.0.0.1:{port}")

    def run(self, body, query="", model="m", **options):
        return self.http.post(f"{self.ai}/run/{model}{query}", json=body, **options)

    def submit(self, *prompts, **beside):
        answer = self.run({"requests": [{"prompt": prompt} for prompt in prompts], **beside}, "?queueRequest=true")
        assert answer.status_code == 202, answer.text
        return answer.json()["result"]["request_id"]

    def poll(self, request_id):
        return self.run({"request_id": request_id}).json()["result"]

    def finished(self, request_id):
        wait_for(lambda: "responses" in self.poll(request_id))
        return self.poll(request_id)

    def batches(self):
        return self.store.batches.list(self.key.account)

"""A real loader whose workers are threads over scripted backends, and whose downloads are instant."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe

from slackwater.cli.child import Child
from slackwater.cli.on_demand.device import Device
from slackwater.cli.on_demand.loader import Loader
from slackwater.cli.on_demand.offers import Offers
from slackwater.cli.roles import DRAINED, Downloaded, Replica
from slackwater.core.errors import SlackwaterError, StartupError
from slackwater.core.models import ModelInfo
from slackwater.workers.main import run_worker
from tests.support.scripted import ScriptedBackend, ScriptedProbe
from tests.support.services import wait_for


class ThreadChild(Child):
    def __init__(self, run):
        self.pipe, theirs = Pipe()
        self._stop = threading.Event()

        def main():
            with theirs, suppress(OSError):
                try:
                    run(theirs.send, self._stop)
                except SlackwaterError as error:
                    theirs.send(SlackwaterError(str(error)))

        self._thread = threading.Thread(target=main)
        self._thread.start()

    def terminate(self):
        self._stop.set()

    def reap(self, wait_s=0.0):
        self.terminate()
        self._thread.join()
        self.pipe.close()
        return "exited with status 1"


class ScriptedHost:
    """One `worker --on-demand`. A model whose name starts with `missing` cannot be downloaded."""

    def __init__(self, site, *models, name="host", devices=1, starting=(), **script):
        self.site, self.models, self.name, self.devices, self.starting = site, models, name, devices, starting
        self.script = script
        self.loads: list[str] = []
        self.loaded: dict[str, ScriptedBackend] = {}
        """By worker name."""
        self.most_loaded = 0
        self.broken: set[str] = set()
        self.may_load, self.may_download = threading.Event(), threading.Event()
        self.may_load.set()
        self.may_download.set()

    def backend(self, model):
        """Waits until the model is loaded."""
        return wait_for(lambda: next((each for each in [*self.loaded.values()] if each.model.name == model), None))

    @contextmanager
    def running(self, **settings):
        store, stop, ready = self.site.store, threading.Event(), threading.Event()
        self.settings = replace(self.site.settings, **settings)
        for model in self.models:
            store.catalogue.register(ModelInfo(model, 8192))
        plans = [Replica(f"{self.name}/{at}/on-demand", "", "cpu", 0, 1.0) for at in range(self.devices)]
        devices = [Device(self.settings, plan, self._start_worker) for plan in plans]
        offers = Offers(store, dict.fromkeys(self.models, b"checkpoint"), (), self._download)
        loader = Loader(self.settings, store, offers, devices, self.starting)
        self.thread = threading.Thread(target=loader.run, args=(stop, ready.set))
        self.thread.start()
        try:
            assert ready.wait(60)
            yield self
        finally:
            stop.set()
            self.thread.join()

    def _download(self, model):
        def run(report, stop):
            wait_for(lambda: self.may_download.is_set() or stop.is_set())
            if model.startswith("missing"):
                raise StartupError(f"The model {model} is not a folder.")
            report(Downloaded(ModelInfo(model, 8192), b"checkpoint"))

        return ThreadChild(run)

    def _start_worker(self, replica, _checkpoint):
        async def work(report, stop):
            backend, drain = ScriptedBackend(replica.model, **self.script), asyncio.Event()
            self.loaded[replica.name] = backend
            self.most_loaded = max(self.most_loaded, len(self.loaded))
            arguments = (self.settings, replica.name, self.site.store, backend, ScriptedProbe(), drain)
            working = asyncio.create_task(run_worker(*arguments, lambda: report("ready"), report))
            while not (stop.is_set() or working.done()):
                await asyncio.wait([working], timeout=0.02)
            drain.set()
            try:
                await working
            finally:
                del self.loaded[replica.name]

        def run(report, stop):
            self.loads.append(replica.model)
            wait_for(lambda: self.may_load.is_set() or stop.is_set())
            if replica.model in self.broken:
                raise StartupError("The weights in /srv/secret lack a tensor.")
            asyncio.run(work(report, stop))
            report(DRAINED)

        return ThreadChild(run)

"""Reads the input files of OpenAI batches into the queue, in the background, and takes over from gateways that died."""

import asyncio
import logging
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import msgspec

from slackwater.app.admission import Admission
from slackwater.app.batches.pacing import UNHURRIED, Pacer, Pause
from slackwater.app.directory import choose_model
from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.settings import Settings
from slackwater.protocol.common.limits import MB
from slackwater.protocol.openai.batch_lines import InvalidFile, read_lines, request_of
from slackwater.protocol.openai.batch_objects import BatchDetails, LineError, LineErrors
from slackwater.store import Store, StoreUnavailable
from slackwater.store.catalogue import by_name
from slackwater.store.database import StoreFull
from slackwater.store.queue.validation import BatchModel
from slackwater.store.types import Batch, NewItem

log = logging.getLogger(__name__)

_THREADS = 32
"""One for each account that has a file to read. They share one pace, so more of them take no more of a core."""


class _Stopping(Exception):
    pass


class BatchValidator:
    def __init__(self, settings: Settings, store: Store, admission: Admission, pacer: Pacer) -> None:
        self._settings, self._store, self._admission, self._pacer = settings, store, admission, pacer
        self._threads = ThreadPoolExecutor(_THREADS, "validate")
        self._pending: dict[str, dict[str, tuple[Batch, Mapping[str, str]]]] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def start(self, batch: Batch, trace: Mapping[str, str]) -> None:
        """An account's files are read one at a time, so that one account cannot take every thread.

        `trace` is the trace context for the batch's items. A gateway that takes the batch over does not have it.
        """
        with self._lock:
            pending = self._pending.setdefault(batch.account, {})
            if not pending:
                self._threads.submit(self._run, batch, trace)
            pending[batch.id] = batch, trace

    async def take_over(self) -> None:
        for batch in await asyncio.to_thread(self._store.validation.take_over_stalled):
            self.start(batch, {})

    async def close(self) -> None:
        self._stopping.set()
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    def _run(self, batch: Batch, trace: Mapping[str, str]) -> None:
        """If this is interrupted, the batch stays in the validating state, and a gateway takes it over later."""
        try:
            self._validate(batch, trace)
            self._store.validation.drop_unpublished(batch)
        except (_Stopping, StoreUnavailable):
            pass
        except Exception:
            log.exception("The input of batch %s could not be read, and will be tried again.", batch.id)
        finally:
            with self._lock:
                del (pending := self._pending[batch.account])[batch.id]
                if pending and not self._stopping.is_set():
                    self._threads.submit(self._run, *next(iter(pending.values())))

    def _validate(self, batch: Batch, trace: Mapping[str, str]) -> None:
        try:
            with self._pacer.pacing(batch.account, UNHURRIED) as throttle:
                return self._enqueue(batch, trace, throttle)
        except StoreFull as full:  # A half-written batch would keep the disk full for everybody.
            errors = [LineError(full.kind, full.message, None, None)]
        except RequestError as error:
            if error.failure.kind is Kind.UNAVAILABLE:
                raise
            errors = [LineError(error.failure.kind, error.failure.message, error.failure.param, None)]
        except InvalidFile as invalid:
            errors = list(invalid.errors)
        self._store.validation.reject(
            batch, msgspec.json.encode(LineErrors(errors)), Failure(Kind.INVALID_REQUEST, errors[0].sentence)
        )

    def _enqueue(self, batch: Batch, trace: Mapping[str, str], throttle: Pause) -> None:
        store, endpoint = self._store, msgspec.json.decode(batch.details or b"", type=BatchDetails).endpoint
        if (file := store.validation.input_of(batch)) is None:
            raise InvalidFile(
                LineError("invalid_request", "No uploaded file has this id; upload it first.", "file_id", None)
            )
        key = store.keys.get(batch.key_id)

        def pause() -> None:
            if self._stopping.is_set():
                raise _Stopping
            throttle()

        models = store.catalogue.models()
        aliases = {alias: model.name for model in models for alias in model.aliases}
        lines = read_lines(store.files.chunks(file), endpoint, self._settings, pause, aliases)
        first = next(lines)
        try:
            model = choose_model(by_name(models), first.model, key)
        except RequestError as error:
            raise InvalidFile(LineError("model_not_found", error.failure.message, "body.model", first.number)) from None

        def items() -> Iterator[NewItem]:
            for line in chain([first], lines):
                try:
                    request = request_of(endpoint, line.body)
                    admitted = self._admission.admit(batch.account, line.model, model, request, trace)
                    yield NewItem(admitted, line.custom_id)
                except RequestError as error:
                    if error.failure.kind is Kind.UNAVAILABLE:  # The gateway is at fault, and not the line.
                        raise
                    yield NewItem(error.failure, line.custom_id)

        target = BatchModel(model.name, first.model, model.capabilities.task)
        store.validation.fill(batch, key, items(), target, self._settings.min_free_mb * MB)

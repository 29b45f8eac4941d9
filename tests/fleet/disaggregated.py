"""A gateway, a prefill replica and a decode replica of the real small model, as processes."""

import uuid
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from slackwater.cli.bench.target import words
from slackwater.core.requests import GenerateRequest, Sampling, Tier
from slackwater.core.results import Generation
from slackwater.protocol.internal import GENERATE_PATH, Call, FrameReader, encode_call
from slackwater.store import Store
from tests.fleet.processes import Fleet
from tests.support.relay import Relay
from tests.support.services import free_port, wait_for
from tests.support.serving import MODEL, START_S

BLOCK_BYTES = 30 * 3 * 2 * 64 * 32 * 4
"""Layers, KV heads, a key and a value, head size, tokens, and bytes of a float32."""
GREEDY = {"model": MODEL, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def prompt_of(tokens, seed):
    return words(tokens - 6, seed) + ". The capital of France is"


class Disaggregated:
    """Every byte between the replicas passes `relay`, unless NIXL carries it."""

    def __init__(self, stack, folder, database_url, variables=None, **settings):
        # With float32 products, where a prompt is cut into steps changes its logits only in their last digits.
        settings = {"threads": 1, "kv_cache_mb": 128, "cpu_dtype": "float32", "prefill_min_tokens": 64} | settings
        self.fleet = fleet = Fleet(folder, model=MODEL, database_url=database_url, worker_host="127.0.0.1", **settings)
        stack.enter_context(fleet)
        self._variables, self._port, self.http = variables or {}, free_port(), fleet.http
        self.relay = stack.enter_context(Relay(self._port))
        self.url = fleet.gateway().wait().url
        self.store = stack.enter_context(Store(database_url))
        self.prefill, self.decode = self.start_prefill(), self.start_worker("decode")
        self.wait()
        self.http.patch(f"{self.url}/admin/models/{MODEL}/controls", json={"gate_close": 1}).raise_for_status()

    def start_worker(self, role, **settings):
        return self.fleet.real_worker(variables=self._variables | {"SLACKWATER_ROLE": role}, **settings)

    def start_prefill(self, **settings):
        folder = self.fleet.folder / "prefill"
        return self.start_worker(
            "prefill", worker_port=self._port, advertise_host=Relay.HOST, data_dir=folder, **settings
        )

    def wait(self):
        """Until the gateway has found both. If it knows only the prefill replica, its own calls pass the relay."""
        self.prefill.wait(START_S)
        self.decode.wait(START_S)

        def decoded_after_a_transfer():
            before, answered = self.relay.received, self.decode.log.read_text().count('"generation"')
            self.post(prompt_of(70, uuid.uuid4()), max_tokens=1)
            return self.relay.received > before and self.decode.log.read_text().count('"generation"') > answered

        wait_for(decoded_after_a_transfer)

    def worker(self, role):
        return next(worker for worker in self.store.workers.known() if worker.role == role)

    def post(self, prompt, key=None, **options):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return self.http.post(f"{self.url}/v1/completions", json=GREEDY | {"prompt": prompt} | options, headers=headers)

    def complete(self, prompt, key=None, **options):
        return self.post(prompt, key, **options).raise_for_status().json()

    def assert_right(self, answer, prompt):
        """Against the decode replica's answer to a call that names no prefill replica, for an account with no cache."""
        sampling = Sampling(temperature=0, max_tokens=GREEDY["max_tokens"], ignore_eos=True, logprobs=0)
        call = encode_call(Call(GenerateRequest(text=prompt, sampling=sampling), Tier.SYNC, answer["id"]))
        token = {"authorization": f"Bearer {self.store.keys.internal_token()}"}
        frames = self.http.post(self.worker("decode").url + GENERATE_PATH, content=call, headers=token).content
        alone = Generation.from_deltas(FrameReader().feed(frames))
        logprobs = pytest.approx([each.logprob for each in alone.choices[0].logprobs], abs=1e-3)
        for choice in answer["choices"]:
            assert (choice["text"], choice["logprobs"]["token_logprobs"]) == (alone.choices[0].text, logprobs)
        assert answer["usage"]["prompt_tokens"] == alone.usage.prompt_tokens

    def transfers(self, outcome="ok", at_least=1):
        """The decode replica's totals, once it has reported that many with the outcome."""

        def reported():
            totals = (snapshot := self.worker("decode").snapshot) and snapshot.transfers
            return totals if totals and totals.outcomes.get(outcome, 0) >= at_least else None

        return wait_for(reported)


@contextmanager
def disaggregated(folder, database_url, variables=None, **settings):
    with ExitStack() as stack:
        yield Disaggregated(stack, folder, database_url, variables, **settings)


def processes_of(member):
    supervisor = psutil.Process(member.process.pid)
    return [supervisor, *supervisor.children(recursive=True)]


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

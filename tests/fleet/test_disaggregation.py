"""Disaggregated prefill between real processes, with the real small model."""

import hashlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest

from slackwater.core.requests import GenerateRequest, Tier
from slackwater.engine.models.checkpoint import fetch
from slackwater.protocol import kv_transfer
from slackwater.protocol.internal import Call, FrameReader, encode_call
from tests.fleet.disaggregated import (
    BLOCK_BYTES,
    GREEDY,
    cached_tokens,
    disaggregated,
    processes_of,
    prompt_of,
    signal_all,
)
from tests.fleet.processes import ADMIN_KEY, AI
from tests.support.services import wait_for
from tests.support.serving import MODEL, slackwater

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
NIXL = Path(__file__).parents[2] / ".tools/nixl"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with disaggregated(folder, f"sqlite:///{folder / 'slackwater.db'}", prefill_timeout_s=120) as started:
        yield started


def blocks_moved(pair, before):
    return (pair.relay.received - before) // BLOCK_BYTES


def test_a_long_prompt_is_imported_once_and_answered_as_without_a_prefill_replica(pair):
    prompt, before = prompt_of(100, "long"), pair.relay.received
    first = pair.complete(prompt, n=2)
    assert (blocks_moved(pair, before), cached_tokens(first)) == (3, 0)
    pair.assert_right(first, prompt)

    before = pair.relay.received
    assert (cached_tokens(pair.complete(prompt)), cached_tokens(pair.complete(prompt_of(60, "short")))) == (96, 0)
    assert pair.relay.received == before
    assert (cached_tokens(pair.complete(prompt + prompt_of(64, "turn"))), blocks_moved(pair, before)) == (96, 2)

    before, (_, other_account) = pair.relay.received, pair.store.keys.create("bob")
    assert (cached_tokens(pair.complete(prompt, other_account)), blocks_moved(pair, before)) == (0, 3)


def test_transfer_calls_need_the_token_the_format_and_a_valid_body(pair):
    layout = f"{fetch(MODEL).digest()} cpu torch.float32 [30, 3, 4096]"
    token = {"authorization": f"Bearer {pair.store.keys.internal_token()}"}
    form = {kv_transfer.FORMAT_HEADER: hashlib.sha256(layout.encode()).hexdigest()}

    def post(path, body=b"junk", headers=token | form, role="prefill"):
        return pair.http.post(pair.worker(role).url + path, content=body, headers=headers)

    for path in kv_transfer.PATHS:
        refusals = post(path, headers=form), post(path, headers=token), post(path, role="decode")
        assert [each.status_code for each in refusals] == [401, 409, 409]
    assert [post(path).status_code for path in kv_transfer.PATHS] == [400, 400, 410]
    unknown = msgspec.msgpack.encode(kv_transfer.BlocksCall("alice", (bytes(32),)))
    assert post(kv_transfer.BLOCKS_PATH, unknown).status_code == 410
    for token_ids, kind in (
        ([10**6], "invalid_request"),
        (None, "invalid_request"),
        ([1] * 9000, "context_length_exceeded"),
    ):
        call = encode_call(Call(GenerateRequest(token_ids=token_ids), Tier.SYNC, "alice"))
        assert [each.kind for each in FrameReader().feed(post(kv_transfer.PREFILL_PATH, call).content)] == [kind]


def test_a_streamed_chat_with_a_schema_is_imported(pair):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    body = {"model": MODEL, "messages": [{"role": "user", "content": prompt_of(100, "schema")}], "stream": True}
    body |= {
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    before, lines = pair.relay.received, pair.http.post(f"{pair.url}/v1/chat/completions", json=body).text.splitlines()
    chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    assert (list(json.loads(text)), blocks_moved(pair, before)) == (["ok"], 4)


def test_many_transfers_at_once_mix_no_blocks(pair):
    prompts, before = [prompt_of(100, ("many", number)) for number in range(12)], pair.relay.received
    keys = [pair.store.keys.create(f"account-{number % 3}")[1] for number in range(12)]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(pair.complete, prompts, keys))
    assert blocks_moved(pair, before) == 36
    for answer, prompt in zip(answers, prompts, strict=True):
        pair.assert_right(answer, prompt)


def test_a_client_that_leaves_in_mid_transfer_frees_both_replicas(pair):
    body = json.dumps(GREEDY | {"prompt": prompt_of(2000, "leaves"), "stream": True}).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {ADMIN_KEY}\r\ncontent-length: {len(body)}"
    )
    before = pair.relay.received
    with socket.create_connection(("127.0.0.1", urlsplit(pair.url).port)) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode() + body)
        wait_for(lambda: blocks_moved(pair, before))
    pair.transfers("abandoned")
    pair.complete(prompt_of(100, "after"))
    wait_for(
        lambda: not any(each.snapshot.sync_requests or each.snapshot.kv_in_use for each in pair.store.workers.live())
    )
    assert blocks_moved(pair, before) < 2000 // 32


def test_the_commands_show_roles_and_transfers(pair):
    pair.transfers()
    status = slackwater("status", SLACKWATER_URL=pair.url, SLACKWATER_API_KEY=ADMIN_KEY).stdout
    assert all(text in status for text in ("(prefill): ", "(decode): ", "KV transfers: ", " ms each"))
    assert all(text in pair.fleet.command("workers").stdout for text in ("  prefill\n", "  decode; KV transfers: "))


@pytest.mark.parametrize(
    ("fault", "outcome"), [(signal.SIGKILL, "failed"), (signal.SIGSTOP, "late")], ids=["killed", "frozen"]
)
def test_losing_the_prefill_replica_in_mid_transfer_loses_no_request_and_no_item(
    tmp_path, database_url, fault, outcome
):
    with disaggregated(tmp_path, database_url, lease_s=8, slots=2, prefill_timeout_s=15) as pair:
        pair.fleet.tasks().wait()
        item = {
            "prompt": "The capital of France is",
            "raw": True,
            "temperature": 0,
            "max_tokens": 100,
            "ignore_eos": True,
        }
        run, prompts = f"{pair.url}{AI}/run/{MODEL}", [prompt_of(400, seed) for seed in range(2)]
        submit = pair.http.post(run, json={"requests": [item] * 12, "queueRequest": True}).raise_for_status()
        wait_for(lambda: len(pair.store.overview.leased()) == 2)

        processes = processes_of(pair.prefill)
        pair.relay.after(7 * BLOCK_BYTES, lambda: signal_all(processes, fault))
        try:
            with ThreadPoolExecutor(2) as pool:
                answers = list(pool.map(pair.complete, prompts))
            for answer, prompt in zip(answers, prompts, strict=True):
                pair.assert_right(answer, prompt)
                assert cached_tokens(answer) == 0
            assert pair.transfers(outcome, 2).tokens >= 4 * 32
            poll = {"request_id": submit.json()["result"]["request_id"]}
            responses = wait_for(lambda: pair.http.post(run, json=poll).json()["result"].get("responses"), 200)
        finally:
            signal_all(processes, signal.SIGKILL)
        assert [(each["id"], each["success"]) for each in responses] == [(number, True) for number in range(12)]
        assert all(each["result"]["response"].startswith(" Paris") for each in responses)
        (queued,) = (
            each
            for each in pair.store.usage.totals(pair.store.keys.authenticate(ADMIN_KEY).account)
            if each.tier is Tier.BATCH
        )
        assert (queued.requests, queued.usage.completion_tokens) == (12, 1200)


def test_each_replica_answers_alone_when_the_other_has_other_weights_or_is_gone(tmp_path, database_url):
    with disaggregated(tmp_path, database_url, prefill_timeout_s=120) as pair:
        prompt = prompt_of(100, "alone")
        pair.assert_right(pair.complete(prompt), prompt)
        pair.prefill.process.terminate()
        pair.prefill.process.wait(60)
        pair.prefill = pair.start_prefill(quantize="int8")
        pair.wait()
        prompt, before = prompt_of(100, "other weights"), pair.relay.received
        pair.assert_right(pair.complete(prompt), prompt)
        assert (pair.transfers("incompatible").outcomes["incompatible"] >= 1, blocks_moved(pair, before)) == (True, 0)
        pair.decode.process.terminate()
        pair.decode.process.wait(60)
        assert pair.complete(prompt)["usage"]["completion_tokens"] == GREEDY["max_tokens"]


@pytest.mark.skipif(not (NIXL / "nixl_cu12").is_dir(), reason="`make test-all` installs NIXL on Linux")
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_nixl_carries_the_blocks_and_a_lost_peer_costs_no_answer(tmp_path, fault):
    variables = {"PYTHONPATH": str(NIXL), "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    with disaggregated(tmp_path, f"sqlite:///{tmp_path / 'slackwater.db'}", variables, prefill_timeout_s=15) as pair:
        prompt = prompt_of(400, "nixl")
        pair.assert_right(pair.complete(prompt), prompt)
        totals = pair.transfers("ok", 2)
        assert (totals.nixl_bytes, blocks_moved(pair, 0)) == (totals.bytes, 0)
        assert totals.bytes >= 12 * BLOCK_BYTES
        processes = processes_of(pair.prefill)
        workers = [each for each in processes if each.cmdline()[-1] == "worker"]
        assert workers and not any("libtorch" in part.path for each in workers for part in each.memory_maps())

        # A lease is the first answer of this size, so the peer is lost with a read about to start.
        pair.relay.after(600, lambda: signal_all(processes, fault))
        try:
            answer = pair.complete(prompt := prompt_of(400, "lost"))
        finally:
            signal_all(processes, signal.SIGCONT)
        pair.assert_right(answer, prompt)
        assert "NIXL cannot read" in pair.decode.log.read_text()
        pair.assert_right(pair.complete(prompt := prompt_of(400, "afterwards")), prompt)
        assert blocks_moved(pair, 0) == (12 if fault == signal.SIGSTOP else 0)
        assert pair.decode.log.read_text().count("is ready") == 1


def test_a_role_is_refused_under_serve_and_for_encoders(tmp_path):
    for command, model, reason in (("serve", MODEL, "is for `slackwater worker`"), ("worker", EMBEDDER, "no KV cache")):
        done = slackwater(command, "--role", "prefill", "--model", model, "--data-dir", tmp_path)
        assert (done.returncode, reason in done.stderr) == (1, True)


def test_a_replica_of_three_ranks_exports_blocks_that_one_rank_imports(tmp_path):
    with disaggregated(tmp_path, f"sqlite:///{tmp_path / 'slackwater.db'}", prefill_timeout_s=120) as pair:
        pair.prefill.process.terminate()
        pair.prefill.process.wait(60)
        pair.prefill = pair.start_prefill(tensor_parallel=3, device="cpu")
        pair.wait()
        prompt, before = prompt_of(100, "ranks"), pair.relay.received
        pair.assert_right(pair.complete(prompt), prompt)
        assert blocks_moved(pair, before) == 3


def test_a_scored_prompt_is_computed_by_the_decode_replica_though_it_has_imported_the_prompt(pair):
    prompt = prompt_of(100, "scored")
    answer, before = pair.complete(prompt)["choices"][0], pair.relay.received
    scored = pair.complete(prompt + answer["text"] + prompt, echo=True, max_tokens=0)
    logprobs = scored["choices"][0]["logprobs"]["token_logprobs"]
    assert (pair.relay.received, len(logprobs)) == (before, scored["usage"]["prompt_tokens"])
    first = scored["choices"][0]["logprobs"]["text_offset"].index(len(prompt))
    assert logprobs[first : first + 6] == pytest.approx(answer["logprobs"]["token_logprobs"], abs=1e-3)

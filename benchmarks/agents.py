"""What a schema costs, and embeddings beside sentence-transformers.

python -m benchmarks.agents schemas embeddings
python -m benchmarks.agents schemas@REVISION  # the working tree's speed with schemas, over that commit's
"""

import asyncio
import itertools
import json
import random
import statistics
import sys
import time
from typing import Any

import httpx
import jsonschema
import numpy as np

from benchmarks.revisions import export, working_tree
from benchmarks.servers import MODEL, PEERS, Server, record, slackwater, slackwater_at
from slackwater.core.settings import FIRST_RUN_MODEL

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
AI = "/client/v4/accounts/any/ai"
WORDS = "tide harbour boat rope sail wind north chart anchor cargo storm light the of and a to in is was".split()  # noqa: SIM905
FIELDS = [
    {"type": "string", "maxLength": 24},
    {"type": "integer", "minimum": -5, "maximum": 2000},
    {"type": "boolean"},
    {"enum": ["low", "medium", "high", None]},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "array", "items": {"type": "string", "maxLength": 8}, "minItems": 1, "maxItems": 3},
    {"anyOf": [{"type": "null"}, {"type": "integer", "minimum": 0, "maximum": 90, "multipleOf": 5}]},
    {"$ref": "#/$defs/place"},
]


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _random_schema(dice: random.Random) -> dict[str, Any]:
    properties = {name: dice.choice(FIELDS) for name in dice.sample(WORDS[:12], dice.randint(2, 5))}
    return _object(properties) | {"$defs": {"place": _object({"city": FIELDS[0], "open": FIELDS[2]})}}


def _queued(http: httpx.Client, model: str, requests: list[dict[str, Any]]) -> tuple[list[Any], float]:
    """The results, and the seconds from the submit until they have been read."""
    began = time.monotonic()
    batch = http.post(f"{AI}/run/{model}?queueRequest=true", json={"requests": requests}).json()["result"]["request_id"]
    while "responses" not in (result := http.post(f"{AI}/run/{model}", json={"request_id": batch}).json()["result"]):
        time.sleep(0.2)
    return [each["result"] for each in result["responses"]], time.monotonic() - began


def _cpu_s(server: Server) -> float:
    """The CPU time so far of this client and of all the server's processes."""
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in server.processes())


async def schemas() -> dict[str, Any]:
    """Each of 200 schemas is new to the engine. The free answers are made exactly as long as the bound ones were."""
    dice, ratios, invalid = random.Random(0), [], []
    async with slackwater() as server:
        with server.client() as http:
            http.patch(f"/admin/models/{FIRST_RUN_MODEL}/controls", json={"gate_close": 1})
            for _ in range(2):
                shapes = [_random_schema(dice) for _ in range(100)]

                def prompt() -> dict[str, Any]:
                    return {
                        "messages": [{"role": "system", "content": f"{dice.randrange(10**5, 10**6)}. Answer in JSON."}]
                    }

                formats = [{"type": "json_schema", "json_schema": shape} for shape in shapes]
                bound, bound_s = _queued(
                    http, FIRST_RUN_MODEL, [prompt() | {"response_format": each} for each in formats]
                )
                lengths = [result["usage"]["completion_tokens"] for result in bound]
                _, free_s = _queued(
                    http, FIRST_RUN_MODEL, [prompt() | {"max_tokens": n, "ignore_eos": True} for n in lengths]
                )
                for result, shape in zip(bound, shapes, strict=True):
                    checker = jsonschema.Draft202012Validator(shape, format_checker=jsonschema.FormatChecker())
                    if not checker.is_valid(result["response"]):
                        invalid.append(result["choices"][0]["message"]["content"])
                ratios.append({"ratio": free_s / bound_s, "tokens_per_s": sum(lengths) / bound_s})
    return {"invalid_of_200": invalid, "rounds": ratios}


async def schemas_against(revision: str, rounds: int = 6) -> dict[str, Any]:
    """Both servers stay up, and take turns at the same greedy requests, each of which has a new schema."""
    dice, ratios = random.Random(0), {"queued": [], "live": []}

    def ask() -> dict[str, Any]:
        messages = [{"role": "system", "content": f"{dice.randrange(10**5, 10**6)}. Answer in JSON."}]
        form = {"type": "json_schema", "json_schema": _random_schema(dice)}
        return {"messages": messages, "response_format": form, "temperature": 0}

    def live(http: httpx.Client, requests: list[dict[str, Any]]) -> tuple[list[Any], float]:
        began = time.monotonic()
        return [
            http.post(f"{AI}/run/{MODEL}", json=each).json()["result"] for each in requests
        ], time.monotonic() - began

    kinds = {"queued": (lambda http, requests: _queued(http, MODEL, requests), 32), "live": (live, 2)}
    with working_tree() as tree:
        async with slackwater_at(export(revision), "before") as before, slackwater_at(tree, "after") as after:
            with before.client() as old, after.client() as new:
                for http in (old, new):
                    http.patch(f"/admin/models/{MODEL}/controls", json={"gate_close": 1})
                    live(http, [ask()])
                    _queued(http, MODEL, [ask()])
                for number, (kind, (run, count)) in itertools.product(range(rounds), kinds.items()):
                    requests, tokens_per_s = [ask() for _ in range(count)], {}
                    for http in (old, new) if number % 2 else (new, old):
                        results, seconds = run(http, requests)
                        tokens_per_s[http] = sum(each["usage"]["completion_tokens"] for each in results) / seconds
                    ratios[kind].append(tokens_per_s[new] / tokens_per_s[old])
    return {kind: {"ratio": statistics.median(each), "rounds": each} for kind, each in ratios.items()}


async def embeddings() -> dict[str, Any]:
    sys.path.append(str(PEERS / "python"))
    from sentence_transformers import CrossEncoder, SentenceTransformer

    dice, peer, rounds = random.Random(0), SentenceTransformer(EMBEDDER, device="cpu"), []
    texts = [" ".join(dice.choices(WORDS, k=min(int(dice.lognormvariate(3.6, 0.9)) + 1, 250))) for _ in range(1000)]
    async with slackwater("--model", RANKER, model=EMBEDDER) as server:
        with server.client() as http:
            http.patch(f"/admin/models/{EMBEDDER}/controls", json={"gate_close": 1})
            while http.get(f"/health/ready?model={RANKER}").is_error:
                time.sleep(0.2)
            for _ in range(3):
                peer_s, peer_cpu_s = {}, {}
                for batch_size in (8, 16, 32):
                    began, began_cpu_s = time.monotonic(), time.process_time()
                    theirs = peer.encode(texts, batch_size=batch_size)
                    peer_s[batch_size] = time.monotonic() - began
                    peer_cpu_s[batch_size] = time.process_time() - began_cpu_s
                began_cpu_s = _cpu_s(server)
                results, ours_s = _queued(http, EMBEDDER, [{"text": text} for text in texts])
                rounds.append(
                    {"ratio": min(peer_s.values()) / ours_s, "texts_per_s": len(texts) / ours_s, "peer_s": peer_s}
                    | {"cpu_s": _cpu_s(server) - began_cpu_s, "peer_cpu_s": peer_cpu_s}
                )
            ask = {"model": RANKER, "query": "when does the tide turn", "documents": texts[:50]}
            ranked = sorted(http.post("/v1/rerank", json=ask).json()["results"], key=lambda each: each["index"])
    scores = CrossEncoder(RANKER, device="cpu").predict([(ask["query"], text) for text in texts[:50]])
    return {
        "ratio": statistics.median(each["ratio"] for each in rounds),
        "rounds": rounds,
        "vector_error": float(np.abs(theirs - [result["data"][0] for result in results]).max()),
        "score_error": float(np.abs(scores - [each["relevance_score"] for each in ranked]).max()),
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        revision = name.partition("@")[2]
        run = schemas_against(revision) if revision else {"schemas": schemas, "embeddings": embeddings}[name]()
        record(name.replace("/", "-"), figures := asyncio.run(run))
        print(name, json.dumps(figures), flush=True)

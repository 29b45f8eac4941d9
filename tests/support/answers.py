"""Asks an OpenAI API in each way that it offers, and reduces the answers to what two runs of a request must share."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

import httpx

from tests.support.services import PLAIN_HTTP, wait_for

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


@dataclass
class Answer:
    """One choice. Ids, times and cached tokens differ from run to run, and are left out."""

    text: str = ""
    reasoning: str = ""
    calls: list[list[str]] = field(default_factory=list)
    """The name and the arguments of each tool call."""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    server_fields: dict[str, object] = field(default_factory=dict)
    """What the choice has beyond OpenAI's fields."""
    tokens: list[list[str]] = field(default_factory=list)
    """With logprobs: each token, and then the most likely ones in its place."""
    logprobs: list[float] = field(default_factory=list, compare=False)
    """One for each string in `tokens`. Compare them with a tolerance, as rounding depends on what a server caches."""

    @classmethod
    def of(cls, events: Iterable[dict]) -> "Answer":
        """From a stream's events, or from a whole response as the only event."""
        answer = cls()
        for event in events:
            assert "error" not in event, event
            for choice in event["choices"]:
                answer._add(choice)
            if usage := event.get("usage"):
                answer.prompt_tokens, answer.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        if answer.calls and answer.finish_reason == "stop":  # vLLM says so of a named call, and Slackwater does not.
            answer.finish_reason = "tool_calls"
        # vLLM reformats the arguments of a whole response, and not those of a stream.
        answer.calls = [[name, json.dumps(json.loads(arguments))] for name, arguments in answer.calls]
        return answer

    def _add(self, choice: dict) -> None:
        message = choice.get("message") or choice.get("delta") or {}
        self.text += message.get("content") or choice.get("text") or ""
        self.reasoning += message.get("reasoning_content") or message.get("reasoning") or ""
        for call in message.get("tool_calls") or ():
            if name := call["function"].get("name"):
                self.calls.append([name, ""])
            self.calls[-1][1] += call["function"].get("arguments") or ""
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if choice.get("stop_reason") is not None:
            self.server_fields["stop_reason"] = choice["stop_reason"]
        if token_ids := choice.get("token_ids"):
            self.server_fields["token_ids"] = [*self.server_fields.get("token_ids", ()), *token_ids]
        for candidates in _candidates(choice.get("logprobs") or {}):
            self.tokens.append([token for token, _ in candidates])
            self.logprobs += [logprob for _, logprob in candidates]


def _candidates(logprobs: dict) -> list[list[tuple[str, float]]]:
    """For each token: itself and the most likely ones, with their logprobs. Chat and completions differ in shape."""
    if "tokens" in logprobs:
        rows = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return [[(token, logprob), *top.items()] for token, logprob, top in rows]
    return [
        [(each["token"], each["logprob"]) for each in (row, *row["top_logprobs"])]
        for row in logprobs.get("content") or ()
    ]


class Api:
    """One model of an inference server, or of Slackwater. Only Slackwater has batches."""

    def __init__(self, root: str, key: str | None, model: str, headers: dict[str, str] | None = None) -> None:
        headers = {"connection": "close"} | ({"authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        self._client = httpx.Client(base_url=root, headers=headers, timeout=200, trust_env=False, verify=PLAIN_HTTP)
        self._model = {"model": model}

    def post(self, path: str, body: dict) -> httpx.Response:
        return self._client.post(path, json=self._model | body)

    def ask(self, path: str, body: dict) -> dict:
        return _checked(self.post(path, body)).json()

    def stream(self, path: str, body: dict) -> list[dict]:
        response = _checked(self.post(path, body | {"stream": True, "stream_options": {"include_usage": True}}))
        *events, last = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
        assert last == "[DONE]"
        return [json.loads(event) for event in events]

    def queue(self, path: str, body: dict) -> dict:
        (response,) = self.responses(self.submit(path, [body]))
        return response

    def submit(self, path: str, bodies: list[dict]) -> str:
        lines = (
            json.dumps({"custom_id": str(index), "method": "POST", "url": path, "body": self._model | body})
            for index, body in enumerate(bodies)
        )
        upload = self._client.post("/v1/files", data={"purpose": "batch"}, files={"file": "\n".join(lines).encode()})
        batch = {"input_file_id": _checked(upload).json()["id"], "endpoint": path, "completion_window": "24h"}
        return _checked(self._client.post("/v1/batches", json=batch)).json()["id"]

    def batch(self, batch_id: str) -> dict:
        return _checked(self._client.get(f"/v1/batches/{batch_id}")).json()

    def responses(self, batch_id: str) -> list[dict]:
        """The responses in the order of the submit, once the batch has ended with exactly one for each item."""
        wait_for(lambda: self.batch(batch_id)["status"] not in ("validating", "in_progress"), 200)
        batch = self.batch(batch_id)
        assert batch["status"] == "completed", batch
        assert not batch["error_file_id"], self._lines(batch["error_file_id"])
        lines = sorted(self._lines(batch["output_file_id"]), key=lambda line: int(line["custom_id"]))
        assert [int(line["custom_id"]) for line in lines] == list(range(batch["request_counts"]["total"]))
        return [line["response"]["body"] for line in lines]

    def _lines(self, file_id: str) -> list[dict]:
        return [json.loads(line) for line in _checked(self._client.get(f"/v1/files/{file_id}/content")).iter_lines()]

    def __enter__(self) -> "Api":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()


def _checked(response: httpx.Response) -> httpx.Response:
    assert response.is_success, f"{response.status_code} from {response.url}: {response.text}"
    return response

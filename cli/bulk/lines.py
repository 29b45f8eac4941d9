"""A file in which each line is a request already: an OpenAI batch line, or Workers AI's."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from slackwater.cli.bulk.schemas import schema_problem
from slackwater.cli.installation import has_server
from slackwater.client import Answer
from slackwater.client.jobs.tasks import TRUNCATED, Column, Fields, RowFailed, Task
from slackwater.core.errors import SlackwaterError
from slackwater.core.requests import EncodeRequest


class RequestLinesTask(Task):
    def __init__(self) -> None:
        self.wanted, self.shared, self.identity, self.capability = [], {}, "lines", None
        self.added = [Column("answer", "json"), Column("result", "json")]
        self._can_check = has_server()

    def bind(self, columns: Sequence[str]) -> None:
        self._columns = columns

    def request(self, number: int, cells: Sequence[Any]) -> Fields:
        line = {name: cell for name, cell in zip(self._columns, cells, strict=True) if cell is not None}
        try:
            fields = _from_openai(line) if isinstance(line.get("body"), dict) else line
            needs = _capability(fields)
            if self._can_check:
                _check(fields)
        except SlackwaterError as error:
            raise SlackwaterError(f"Line {number:,}: {error}") from None
        model = fields.pop("model", None) or self.model
        if self.capability not in (None, needs) or self.model not in (None, model):
            raise SlackwaterError(f"Line {number:,} is for another model than those before it; split the file.")
        self.capability, self.model = needs, model and str(model)
        return fields

    def row_key(self, request: Fields, text: str) -> str:
        """The order of a line's fields means nothing, but that of a schema's properties does."""
        return json.dumps(sorted(item for item in request.items() if item[0] != "external_reference"))

    def values(self, answer: Answer) -> list[Any]:
        if answer.finish_reason == "length" and answer.response is None:
            raise RowFailed(TRUNCATED)
        return [answer.data or answer.response, msgspec.to_builtins(msgspec.structs.replace(answer, data=[]))]


def _capability(fields: Fields) -> str:
    if "prompt" in fields or "messages" in fields:
        return "text_generation"
    if fields.keys() & {"text", "contexts", "query"}:
        return "rerank" if "query" in fields else "embeddings"
    raise SlackwaterError("It has neither `prompt` nor `messages`. For lines of plain data, give --prompt or --embed.")


def _check(fields: Fields) -> None:
    """Raise what the server would, before anything is queued."""
    from slackwater.protocol.workers_ai.run import read_request

    _, request = read_request(fields, ())
    if not isinstance(request, EncodeRequest) and request.schema and (problem := schema_problem(request.schema)):
        raise SlackwaterError(f"Its schema cannot be enforced: {problem}.")


def _from_openai(line: Fields) -> Fields:
    body, url = dict(line["body"]), str(line.get("url", "/v1/chat/completions")).removeprefix("/v1")
    if url in ("/chat/completions", "/completions"):
        return {"temperature": 1} | body | ({"raw": True} if url == "/completions" else {})
    if url == "/embeddings" and body.get("dimensions") is None:
        return {"text": body.pop("input", None)} | body
    what = "`dimensions`" if url == "/embeddings" else f"The url {line.get('url')!r}"
    raise SlackwaterError(f"{what} is not taken here; upload the file to the server's /v1/batches instead.")

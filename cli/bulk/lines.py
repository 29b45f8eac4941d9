"""A file in which each line is a request already: an OpenAI batch line, or Workers AI's."""

from typing import Any

import msgspec

from slackwater.cli.bulk.tasks import TRUNCATED, Fields, RowFailed, Task
from slackwater.cli.bulk.writers import Column
from slackwater.client import Answer
from slackwater.core.errors import RequestError, SlackwaterError
from slackwater.core.requests import EncodeRequest
from slackwater.engine.frontend.schema_check import schema_problem
from slackwater.protocol.workers_ai.run import read_request


class RequestLinesTask(Task):
    def __init__(self) -> None:
        self.wanted, self.shared, self.identity, self.capability = [], {}, "lines", None
        self.added = [Column("answer", "json"), Column("result", "json")]

    def bind(self, columns: list[str]) -> None:
        self._columns = columns

    def request(self, number: int, cells: list[Any]) -> Fields:
        line = {name: cell for name, cell in zip(self._columns, cells, strict=True) if cell is not None}
        try:
            fields = _from_openai(line) if isinstance(line.get("body"), dict) else line
            _, request = read_request(fields, ())
            if (
                not isinstance(request, EncodeRequest)
                and request.schema
                and (problem := schema_problem(request.schema))
            ):
                raise SlackwaterError(f"Its schema cannot be enforced: {problem}.")
        except SlackwaterError as error:
            hint = " For lines of plain data, give --prompt or --embed." * (
                isinstance(error, RequestError) and "neither" in str(error)
            )
            raise SlackwaterError(f"Line {number:,}: {error}{hint}") from None
        needs = (
            "text_generation"
            if not isinstance(request, EncodeRequest)
            else "embeddings"
            if request.query is None
            else "rerank"
        )
        model = fields.pop("model", None) or self.model
        if self.capability not in (None, needs) or self.model not in (None, model):
            raise SlackwaterError(f"Line {number:,} is for another model than those before it; split the file.")
        self.capability, self.model = needs, model and str(model)
        return fields

    def values(self, answer: Answer) -> list[Any]:
        if answer.finish_reason == "length" and answer.response is None:
            raise RowFailed(TRUNCATED)
        return [answer.data or answer.response, msgspec.to_builtins(msgspec.structs.replace(answer, data=[]))]


def _from_openai(line: Fields) -> Fields:
    body, url = dict(line["body"]), str(line.get("url", "/v1/chat/completions")).removeprefix("/v1")
    if url in ("/chat/completions", "/completions"):
        return {"temperature": 1} | body | ({"raw": True} if url == "/completions" else {})
    if url == "/embeddings" and body.get("dimensions") is None:
        return {"text": body.pop("input", None)} | body
    what = "`dimensions`" if url == "/embeddings" else f"The url {line.get('url')!r}"
    raise SlackwaterError(f"{what} is not taken here; upload the file to the server's /v1/batches instead.")

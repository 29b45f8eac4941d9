"""What is asked of each row, and the columns that its answer fills."""

import json
import math
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from slackwater.client.jobs.cells import text_of
from slackwater.client.jobs.columns import position
from slackwater.client.types import Answer
from slackwater.core.errors import SlackwaterError

Fields = dict[str, Any]

_PLACEHOLDER = re.compile(r"""\{\{([^{}"\n]+)\}\}|\{ *([^{}"'\s][^{}"\n]*)\}""")
"""Braces around anything else, such as an example in JSON, are text. Doubled ones stand for single ones."""
_TYPES: dict[str, Any] = {"string": str, "integer": int, "number": int | float, "boolean": bool}
_DEFAULT_MAX_TOKENS = 1024
TRUNCATED = "The answer was cut short; allow more tokens, or give the schema's strings a maxLength."


class RowFailed(Exception):
    pass


class Column(NamedTuple):
    name: str
    type: str = "string"
    """string, integer, number, boolean, vector, or json for anything else."""


class Task(ABC):
    wanted: list[str]
    """The input columns that the task reads."""
    added: list[Column]
    capability: str | None
    """The capability that the model must have."""
    shared: Fields
    """The part of the request that is the same for every row."""
    identity: object
    """Everything that could change a successful answer. It is hashed into the job's id."""
    model: str | None = None
    """The model that the input file names, if any."""
    greedy: bool = False
    """Whether equal requests have equal answers, so that one answer can serve several rows."""
    truncate: bool = False
    """Whether a row that is past the model's context is cut to fit."""

    @property
    def max_tokens(self) -> int | None:
        return self.shared.get("max_tokens")

    def shared_key(self) -> str:
        """What two jobs must have in common to share answers. `reuse` compares the two limits that it leaves out."""
        shared = {name: value for name, value in self.shared.items() if name not in ("max_tokens", "truncate_inputs")}
        return json.dumps([[column.type for column in self.added], shared])

    def row_key(self, request: Fields, text: str) -> str:
        """What in a row's request can change its answer. `text` is the request as JSON."""
        return text

    def longest_cell(self, cells: Sequence[Any]) -> tuple[int, int]:
        """The start and the length of the part of the row's last message that the client may shorten."""
        return 0, 0

    def bind(self, columns: Sequence[str]) -> None:
        self._at = {name: position(name, columns) for name in self.wanted}

    @abstractmethod
    def request(self, number: int, cells: Sequence[Any]) -> Fields:
        """The part of the request that depends on the row. `RowFailed` fails the row, and `SlackwaterError` the job."""

    @abstractmethod
    def values(self, answer: Answer) -> list[Any]:
        """One value for each column in `added`. Raises `RowFailed` if the answer is unusable."""


class PromptTask(Task):
    capability = "text_generation"

    def __init__(
        self,
        prompt: str,
        *,
        system: str | None = None,
        schema: Fields | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        truncate: bool = False,
    ) -> None:
        self._prompt, self._schema = prompt, None if schema is None else _closed(schema)
        self.greedy, self.truncate = not temperature, truncate
        self._places = [(found.start(), found[2].strip()) for found in _PLACEHOLDER.finditer(prompt) if found[2]]
        self.wanted = [name for _, name in self._places]
        if not self.wanted:
            raise SlackwaterError("The prompt names no column; put one in single braces, as in 'Classify: {body}'.")
        properties = self._schema.get("properties") if self._schema else None
        self.added = [Column(name, _type_of(each)) for name, each in (properties or {}).items()]
        self._by_field = bool(self.added)
        self.added = self.added or [Column("answer", "json" if self._schema is not None else "string")]
        self.shared = {"temperature": float(temperature or 0) or 0, "max_tokens": max_tokens or _DEFAULT_MAX_TOKENS}
        instructions = [system] if system else []
        if self._schema is not None:
            self.shared["response_format"] = {"type": "json_schema", "json_schema": self._schema}
            # The server holds the answer to the schema, but does not show it to the model.
            instructions.append(f"Answer in JSON with this schema: {json.dumps(self._schema, ensure_ascii=False)}")
        self.shared["messages"] = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
        # With a schema, a truncated answer fails its row. Leaving the limit out lets the same job retry with more.
        self.identity = prompt, self.shared | ({} if self._schema is None else {"max_tokens": None})

    def request(self, number: int, cells: Sequence[Any]) -> Fields:
        if not any(text_of(cells[at]).strip() for at in self._at.values()):
            raise RowFailed("Every column in the prompt is empty.")
        return {"messages": [{"role": "user", "content": self._filled(self._prompt, cells)}]}

    def longest_cell(self, cells: Sequence[Any]) -> tuple[int, int]:
        length, at = max((len(text_of(cells[self._at[name]]).strip()), at) for at, name in self._places)
        return len(self._filled(self._prompt[:at], cells)), length

    def _filled(self, template: str, cells: Sequence[Any]) -> str:
        def value(found: re.Match[str]) -> str:
            return text_of(cells[self._at[found[2].strip()]]).strip() if found[2] else f"{{{found[1]}}}"

        return _PLACEHOLDER.sub(value, template)

    def values(self, answer: Answer) -> list[Any]:
        if self._schema is None:
            return [answer.text]
        if answer.finish_reason == "length":
            raise RowFailed(TRUNCATED)
        if not self._by_field:
            return [answer.response]
        if isinstance(answer.response, dict):
            values = [answer.response.get(column.name) for column in self.added]
            if all(_fits(value, column.type) for value, column in zip(values, self.added, strict=True)):
                return values
        raise RowFailed("The answer does not fit the schema's types.")


class EmbeddingTask(Task):
    capability = "embeddings"
    greedy = True

    def __init__(self, column: str, *, truncate: bool = False) -> None:
        self.wanted, self.added, self.identity = [column], [Column("embedding", "vector")], ("embed", column)
        self.shared, self.truncate = {"truncate_inputs": truncate}, truncate

    def request(self, number: int, cells: Sequence[Any]) -> Fields:
        if not (text := text_of(cells[self._at[self.wanted[0]]]).strip()):
            raise RowFailed("There is no text to embed.")
        return {"text": text}

    def values(self, answer: Answer) -> list[Any]:
        return [array("f", answer.data[0])]


def whole_request(shared: Fields, own: Fields) -> Fields:
    return shared | own | ({"messages": shared["messages"] + own["messages"]} if "messages" in shared else {})


def _closed(schema: Fields) -> Fields:
    if isinstance(schema.get("properties"), dict) and "$ref" not in schema:
        # Otherwise a model may leave every column empty, or write fields that have no column.
        schema = {"type": "object", "required": list(schema["properties"]), "additionalProperties": False} | schema
    return dict(schema)


def _type_of(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "json"
    kinds = schema.get("type") or [each.get("type") for each in schema.get("anyOf", ()) if isinstance(each, dict)]
    real = [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind != "null"]
    return real[0] if len(real) == 1 and isinstance(real[0], str) and real[0] in _TYPES else "json"


def _fits(value: Any, kind: str) -> bool:
    if value is None or kind == "json":
        return True
    most = math.inf if isinstance(value, float) else 1 << (63 if kind == "integer" else 53)
    if isinstance(value, bool) != (kind == "boolean") or (isinstance(value, int | float) and abs(value) >= most):
        return False
    return isinstance(value, _TYPES[kind])

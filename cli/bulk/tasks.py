"""What is asked of each row, and the columns that its answer fills."""

import json
import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from slackwater.cli.bulk.cells import text_of
from slackwater.cli.bulk.columns import position
from slackwater.cli.bulk.writers import Column
from slackwater.client import Answer
from slackwater.core.errors import SlackwaterError
from slackwater.engine.frontend.schema_check import schema_problem

Fields = dict[str, Any]

_PLACEHOLDER = re.compile(r"""\{\{([^{}"\n]+)\}\}|\{ *([^{}"'\s][^{}"\n]*)\}""")
"""Braces around anything else, such as an example in JSON, are text. Doubled ones stand for single ones."""
_TYPES: dict[str, Any] = {"string": str, "integer": int, "number": int | float, "boolean": bool}
_DEFAULT_MAX_TOKENS = 1024
TRUNCATED = "The answer was cut short; allow more tokens (--max-tokens), or give the schema's strings a maxLength."


class RowFailed(Exception):
    pass


@dataclass(frozen=True, slots=True)
class TaskOptions:
    prompt: str | None = None
    system: str | None = None
    schema: Path | None = None
    embed: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    truncate: bool = False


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

    def bind(self, columns: list[str]) -> None:
        self._at = {name: position(name, columns) for name in self.wanted}

    @abstractmethod
    def request(self, number: int, cells: list[Any]) -> Fields:
        """The part of the request that depends on the row. `RowFailed` fails the row, and `SlackwaterError` the job."""

    @abstractmethod
    def values(self, answer: Answer) -> list[Any]:
        """One value for each column in `added`. Raises `RowFailed` if the answer is unusable."""


class PromptTask(Task):
    capability = "text_generation"

    def __init__(self, prompt: str, options: TaskOptions) -> None:
        self._prompt, self._schema = prompt, _read_schema(options.schema) if options.schema else None
        self.wanted = [found[2].strip() for found in _PLACEHOLDER.finditer(prompt) if found[2]]
        if not self.wanted:
            raise SlackwaterError("--prompt names no column; put one in single braces, as in 'Classify: {body}'.")
        properties = self._schema.get("properties") if self._schema else None
        self.added = [Column(name, _type_of(each)) for name, each in (properties or {}).items()]
        self._by_field = bool(self.added)
        self.added = self.added or [Column("answer", "json" if self._schema is not None else "string")]
        self.shared = {"temperature": options.temperature or 0, "max_tokens": options.max_tokens or _DEFAULT_MAX_TOKENS}
        system = [options.system] if options.system else []
        if self._schema is not None:
            self.shared["response_format"] = {"type": "json_schema", "json_schema": self._schema}
            # The server holds the answer to the schema, but does not show it to the model.
            system.append(f"Answer in JSON with this schema: {json.dumps(self._schema, ensure_ascii=False)}")
        self.shared["messages"] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        # With a schema, a truncated answer fails its row. Leaving the limit out lets the same job retry with more.
        self.identity = prompt, self.shared | ({} if self._schema is None else {"max_tokens": None})

    def request(self, number: int, cells: list[Any]) -> Fields:
        def filled(found: re.Match[str]) -> str:
            return text_of(cells[self._at[found[2].strip()]]).strip() if found[2] else f"{{{found[1]}}}"

        if not any(text_of(cells[at]).strip() for at in self._at.values()):
            raise RowFailed("Every column in the prompt is empty.")
        return {"messages": [{"role": "user", "content": _PLACEHOLDER.sub(filled, self._prompt)}]}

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

    def __init__(self, column: str, options: TaskOptions) -> None:
        self.wanted, self.added, self.identity = [column], [Column("embedding", "vector")], ("embed", column)
        self.shared = {"truncate_inputs": options.truncate}

    def request(self, number: int, cells: list[Any]) -> Fields:
        if not (text := text_of(cells[self._at[self.wanted[0]]]).strip()):
            raise RowFailed("There is no text to embed.")
        return {"text": text}

    def values(self, answer: Answer) -> list[Any]:
        return [np.array(answer.data[0], "<f4")]


def whole_request(shared: Fields, own: Fields) -> Fields:
    return shared | own | ({"messages": shared["messages"] + own["messages"]} if "messages" in shared else {})


def _read_schema(path: Path) -> Fields:
    try:
        schema = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        schema = schema.get("json_schema", schema)  # OpenAI wraps it in one or two objects.
        schema = schema["schema"] if "schema" in schema and "properties" not in schema else schema
        problem = schema_problem(schema)
    except OSError as error:
        raise SlackwaterError(f"Cannot read the schema {path}: {error.strerror}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise SlackwaterError(f"The schema {path} must be one JSON object, in UTF-8 ({error}).") from None
    if problem:
        raise SlackwaterError(f"The schema {path} cannot be enforced: {problem}.")
    if not schema.keys() & {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}:
        raise SlackwaterError(
            f'The schema {path} allows anything; write it as {{"type": "object", "properties": {{…}}}}.'
        )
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

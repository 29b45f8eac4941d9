"""Reads the file that --schema names."""

from pathlib import Path
from typing import Any

import msgspec

from slackwater.cli.installation import has_server
from slackwater.core.errors import SlackwaterError


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        schema = schema.get("json_schema", schema)  # OpenAI wraps it in one or two objects.
        schema = dict(schema["schema"] if "schema" in schema and "properties" not in schema else schema)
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
    return schema


def schema_problem(schema: Any) -> str:
    """The small client cannot check a schema. The server then refuses the first submit."""
    if not has_server():
        return ""
    from slackwater.engine.frontend import schema_check

    return schema_check.schema_problem(schema)

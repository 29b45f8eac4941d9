"""Converts between a batch's UUID and OpenAI's prefixed ids, such as `batch_…` and `resp_…`."""

import re
import uuid


def openai_id(prefix: str, batch_id: str) -> str:
    return f"{prefix}_{batch_id.replace('-', '')}"


def batch_id_of(prefix: str, given: str) -> str:
    """The UUID in an OpenAI id. A malformed id gives the empty string, which matches no batch."""
    digits = re.fullmatch(rf"{prefix}_([0-9a-f]{{32}})", given)
    return str(uuid.UUID(digits[1])) if digits else ""

"""Reads results that release 73b6fa9 stored without checking them.

It kept whatever an attached server had sent, such as a log probability of null, and counted the item as succeeded. So
the item stays a success: its text is kept, and each value of the wrong type is replaced.
"""

import math
from typing import Any

from slackwater.core.results import MAX_RESULT_TOKENS


def repair(fields: Any) -> Any:
    """Mend a parsed result in place. Raises `LookupError`, `TypeError` or `ValueError` if it is not a result."""
    fields["usage"] = {name: _count(count) for name, count in dict(fields["usage"]).items()}
    if "choices" not in fields:
        fields["scores"] = [(index, _number(score, math.nan)) for index, score in fields["scores"]]
        return fields
    for choice in fields["choices"]:
        for call in choice["calls"]:
            call["id"], call["name"] = _text(call["id"]), _text(call["name"])
        for entry in choice["logprobs"]:
            # JSON has no -inf, and servers write null for it.
            entry["token"], entry["logprob"] = _text(entry["token"]), _number(entry["logprob"], -math.inf)
            entry["top"] = [(_text(token), _number(logprob, -math.inf)) for token, logprob in entry["top"]]
    return fields


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _number(value: Any, otherwise: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return otherwise


def _count(value: object) -> int:
    number = _number(value, 0)
    return round(number) if 0 <= number <= MAX_RESULT_TOKENS else 0

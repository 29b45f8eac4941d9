"""A cell's value, and its text."""

import json
import re
from datetime import datetime, time
from typing import Any, NamedTuple


class Formatted(NamedTuple):
    """A workbook's number or date, with the format that it was shown in."""

    value: Any
    format: str


def text_of(cell: Any) -> str:
    match cell:
        case str():
            return cell
        case None:
            return ""
        case Formatted(int() | float() as number, shown):
            return _number_text(number, shown)
        case Formatted(datetime() as moment, _) if moment.time() == time():
            return moment.date().isoformat()
        case Formatted(value, _):
            return text_of(value)
        case bool() | list() | dict():
            return json.dumps(cell, ensure_ascii=False, default=str)
        case bytes():
            return cell.hex()
    return str(cell)


def _number_text(number: float, shown: str) -> str:
    """Apply a workbook's number format (a digit mask, fixed decimals or a percentage) without rounding digits away."""
    if found := re.fullmatch(r"(?:#,##)?0(?:\.(0+))?(%?)", shown):
        number = round(number * 100, 12) if found[2] else number
        fixed = f"{number:.{len(found[1] or '')}f}"
        return (fixed if float(fixed) == number else str(number)) + found[2]
    parts = re.findall(r'"[^"]*"|\\.|.', shown)
    if isinstance(number, float) or number < 0 or "0" not in parts or any(part in "#?.,;%[_*E" for part in parts):
        return str(number)
    digits = str(number).zfill(places := parts.count("0"))
    fills = iter([digits[: len(digits) - places + 1], *digits[len(digits) - places + 1 :]])
    return "".join(next(fills) if part == "0" else part.strip('"').removeprefix("\\") for part in parts)


def unique(names: list[str], taken: list[str] | None = None) -> list[str]:
    """Make the names unique, ignoring letter case, by adding a number to each repeat."""
    seen, made = {name.casefold() for name in taken or ()}, []
    for name in names:
        free, number = name or "unnamed", 1
        while free.casefold() in seen:
            free = f"{name or 'unnamed'}_{(number := number + 1)}"
        seen.add(free.casefold())
        made.append(free)
    return made

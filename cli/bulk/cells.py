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
        case Formatted(int() as number, shown) if re.fullmatch("0+", shown):
            return str(number).zfill(len(shown))
        case Formatted(int() | float() as number, shown) if found := re.fullmatch(r"0(?:\.(0+))?(%?)", shown):
            places = len(found[1] or "")
            loses_digits = round(number, places + 2 * len(found[2])) != number
            return str(number) if loses_digits else f"{number:.{places}{found[2] or 'f'}}"
        case Formatted(datetime() as moment, _) if moment.time() == time():
            return moment.date().isoformat()
        case Formatted(value, _):
            return text_of(value)
        case bool() | list() | dict():
            return json.dumps(cell, ensure_ascii=False, default=str)
        case bytes():
            return cell.hex()
    return str(cell)


def unique(names: list[str], taken: list[str] | None = None) -> list[str]:
    """A name that is taken, in any letter case, gets a number."""
    seen, made = {name.casefold() for name in taken or ()}, []
    for name in names:
        free, number = name or "unnamed", 1
        while free.casefold() in seen:
            free = f"{name or 'unnamed'}_{(number := number + 1)}"
        seen.add(free.casefold())
        made.append(free)
    return made

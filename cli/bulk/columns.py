"""Finds the columns that a user named, and the header row."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence

from slackwater.cli.text import one_line
from slackwater.core.errors import SlackwaterError

_LISTED = 30


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def position(wanted: str, columns: Sequence[str]) -> int:
    """Letter case, spaces, dashes and underscores matter only where they tell two columns apart."""
    exact = [at for at, name in enumerate(columns) if name == wanted]
    found = exact or [at for at, name in enumerate(columns) if _folded(name) == _folded(wanted)]
    if len(found) > 1:
        raise SlackwaterError(f"Columns {found[0] + 1} and {found[1] + 1} are both named {wanted!r}; rename one.")
    if found:
        return found[0]
    by_fold = {_folded(name): name for name in columns}
    near = [repr(by_fold[name]) for name in difflib.get_close_matches(_folded(wanted), by_fold, 3, 0.6)]
    listed = ", ".join(one_line(name, 40) for name in columns[:_LISTED]) + ", …" * (len(columns) > _LISTED)
    hint = (
        f"did you mean {' or '.join(near)}? The columns are {listed}."
        if near
        else f"the columns are {listed}. If those are not the header, give --header-row or --separator."
    )
    raise SlackwaterError(f"No column is named {wanted!r}; {hint}")


def header_ranks(
    rows: Iterable[tuple[int, Sequence[str]]], wanted: Sequence[str]
) -> Iterator[tuple[bool, bool, int, int]]:
    """Yield a rank for each row. The row with the highest rank is the header.

    That is the first row that has every wanted name and is wider than all rows above it. A data row may hold those
    names too, but it lies under a row as wide. A title has only one cell, which may equal a wanted name. If no row
    qualifies, the widest wins, so that the error can list its names.
    """
    widest, only_titles = 0, True
    for number, row in rows:
        names = [_folded(cell) for cell in row if cell.strip()]
        if all(_folded(name) in names for name in wanted) and (len(names) > widest or only_titles):
            yield True, len(names) > 1, -number, len(names)
        else:
            yield False, False, len(names), -number
        widest = max(widest, len(names))
        only_titles &= len(names) == 1 and not re.search("[,;\t|]", "".join(row))

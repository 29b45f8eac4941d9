"""Finds the header row."""

import re
from collections.abc import Iterable, Iterator, Sequence

from slackwater.client.jobs.columns import folded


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
        names = [folded(cell) for cell in row if cell.strip()]
        if all(folded(name) in names for name in wanted) and (len(names) > widest or only_titles):
            yield True, len(names) > 1, -number, len(names)
        else:
            yield False, False, len(names), -number
        widest = max(widest, len(names))
        only_titles &= len(names) == 1 and not re.search("[,;\t|]", "".join(row))

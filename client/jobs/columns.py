"""Finds the columns that a user named."""

import difflib
import re
from collections.abc import Sequence

from slackwater.core.errors import SlackwaterError

_LISTED = 30


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def position(wanted: str, columns: Sequence[str], advice: str = "") -> int:
    """Letter case, spaces, dashes and underscores matter only where they tell two columns apart.

    `advice` ends the error if no column has a similar name.
    """
    exact = [at for at, name in enumerate(columns) if name == wanted]
    found = exact or [at for at, name in enumerate(columns) if folded(name) == folded(wanted)]
    if len(found) > 1:
        raise SlackwaterError(f"Columns {found[0] + 1} and {found[1] + 1} are both named {wanted!r}; rename one.")
    if found:
        return found[0]
    by_fold = {folded(name): name for name in columns}
    near = [repr(by_fold[name]) for name in difflib.get_close_matches(folded(wanted), by_fold, 3, 0.6)]
    listed = ", ".join(repr(name[:40])[1:-1] for name in columns[:_LISTED]) + ", …" * (len(columns) > _LISTED)
    hint = (
        f"did you mean {' or '.join(near)}? The columns are {listed}." if near else f"the columns are {listed}.{advice}"
    )
    raise SlackwaterError(f"No column is named {wanted!r}; {hint}")

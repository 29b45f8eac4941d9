"""When each open batch will finish, if its model keeps its recent pace and nothing more is submitted."""

from collections import Counter
from collections.abc import Sequence

from slackwater.store import Store
from slackwater.store.types import Batch

_RECENT_S = 120.0
_LEAST_S = 4.0
"""Workers report every two seconds, so a shorter run has no pace yet."""
_MOST_BATCHES = 500


def estimates(store: Store, wanted: Sequence[Batch]) -> dict[str, float]:
    """Seconds left, by batch. One whose model is paused or has finished nothing lately is left out."""
    left_s: dict[str, float] = {}
    for model in {batch.model for batch in wanted if batch.pending}:
        rivals, now = store.inspection.search(_MOST_BATCHES + 1, status="open", model=model), store.history.now()
        since = max(min((batch.started_at or now for batch in rivals), default=now), now - _RECENT_S)
        if len(rivals) > _MOST_BATCHES or now - since < _LEAST_S or store.catalogue.controls(model).paused:
            continue
        if pace := store.history.pace(model, since):
            left_s |= {
                each.id: items_until_done(each, rivals) / pace
                for each in wanted
                if each.pending and each.model == model
            }
    return left_s


def items_until_done(batch: Batch, open_batches: Sequence[Batch]) -> int:
    """As claims go: accounts take turns, and so do each account's batches."""
    of_account: Counter[str] = Counter()
    for other in open_batches:
        same = other.account == batch.account
        of_account[other.account] += min(other.pending, batch.pending) if same else other.pending
    return sum(min(items, of_account[batch.account]) for items in of_account.values())

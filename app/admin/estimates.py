"""Estimates when each open batch will finish, at its model's recent throughput and with no new submits."""

from collections import Counter
from collections.abc import Sequence

from slackwater.store import Store
from slackwater.store.types import Batch

_WINDOW_S = 120.0
_MIN_WINDOW_S = 4.0
"""Workers report every two seconds, so throughput cannot be measured over a shorter window."""
_MAX_BATCHES = 500


def estimate_seconds_left(store: Store, wanted: Sequence[Batch]) -> dict[str, float]:
    """Seconds left, by batch id. A batch is left out if its model is paused or has finished no item lately."""
    left_s: dict[str, float] = {}
    for model in {batch.model for batch in wanted if batch.pending}:
        open_batches, now = store.inspection.search(_MAX_BATCHES + 1, status="open", model=model), store.history.now()
        since = max(min((batch.started_at or now for batch in open_batches), default=now), now - _WINDOW_S)
        if len(open_batches) > _MAX_BATCHES or now - since < _MIN_WINDOW_S or store.catalogue.controls(model).paused:
            continue
        if items_per_s := store.history.items_per_second(model, since):
            left_s |= {
                each.id: items_until_done(each, open_batches) / items_per_s
                for each in wanted
                if each.pending and each.model == model
            }
    return left_s


def items_until_done(batch: Batch, open_batches: Sequence[Batch]) -> int:
    """How many items will run before `batch` ends.

    If all items take the same work, accounts get equal numbers of them, and so do each account's batches.
    """
    of_account: Counter[str] = Counter()
    for other in open_batches:
        same = other.account == batch.account
        of_account[other.account] += min(other.pending, batch.pending) if same else other.pending
    return sum(min(items, of_account[batch.account]) for items in of_account.values())

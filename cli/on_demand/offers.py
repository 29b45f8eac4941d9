"""The on-demand models that one loader offers: those of its flags, and those that were added at run time."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from slackwater.cli.child import Child
from slackwater.cli.roles import Downloaded
from slackwater.core.errors import SlackwaterError
from slackwater.store import Store
from slackwater.store.on_demand import Demand, Listing

log = logging.getLogger(__name__)

FIRST_RETRY_S = 10.0
LONGEST_RETRY_S = 600.0
_DOWNLOADS_AT_ONCE = 2


@dataclass(frozen=True, slots=True)
class Backoff:
    """A download or a load that failed, and when to try it again."""

    error: str
    delay_s: float
    retry_at: float

    @classmethod
    def after(cls, error: str, earlier: "Backoff | None") -> "Backoff":
        delay_s = min(2 * earlier.delay_s, LONGEST_RETRY_S) if earlier else FIRST_RETRY_S
        return cls(error, delay_s, time.time() + delay_s)

    @property
    def is_over(self) -> bool:
        return time.time() >= self.retry_at


@dataclass(slots=True)
class Offer:
    checkpoint: bytes | None = None
    """Pickled. None until the model has been downloaded and checked."""
    added_at: float | None = None
    removed: bool = False
    failure: Backoff | None = None


class Offers:
    def __init__(
        self, store: Store, given: Mapping[str, bytes], always_on: Collection[str], download: Callable[[str], Child]
    ) -> None:
        """`given` has the checkpoints of the --on-demand flags, and `download` starts the role of that name."""
        self._store, self._given, self._always_on, self._download = store, given, always_on, download
        self._downloads: dict[str, Child] = {}
        self.by_model: dict[str, Offer] = {}

    def refresh(self) -> dict[str, Demand]:
        """Follow the store. Returns the demand for each offered model that is in the catalogue."""
        listings = self._store.on_demand.listings()
        names = [*self._given, *(name for name, each in listings.items() if each.added_at and name not in self._given)]
        demand = self._store.on_demand.demand(names) if names else {}
        offers = {}
        for name in names:
            added_at, removed = listings.get(name, Listing())
            if removed and not (name in demand and demand[name].has_batches):
                continue
            offer = offers[name] = self.by_model.get(name) or Offer(self._given.get(name))
            if offer.added_at != added_at:
                offer.added_at, offer.failure = added_at, None
            offer.removed = removed
        self.by_model = offers
        self._follow_downloads()
        return {name: each for name, each in demand.items() if name in offers}

    def close(self) -> None:
        for child in self._downloads.values():
            child.reap()

    def _follow_downloads(self) -> None:
        for name, child in list(self._downloads.items()):
            if name not in self.by_model:
                self._downloads.pop(name).reap()
            elif child.pipe.poll():
                self._finish(name, self._downloads.pop(name))
        for name, offer in self.by_model.items():
            if offer.checkpoint or name in self._downloads or (offer.failure and not offer.failure.is_over):
                continue
            if name in self._always_on:
                offer.failure = Backoff.after(f"{name} is a --model or an --attach here.", offer.failure)
            elif len(self._downloads) < _DOWNLOADS_AT_ONCE:
                self._downloads[name] = self._download(name)

    def _finish(self, name: str, child: Child) -> None:
        offer, message = self.by_model[name], child.receive()
        exit_text = child.reap(wait_s=1)
        if isinstance(message, Downloaded):
            self._store.catalogue.register(message.info)
            offer.checkpoint, offer.failure = message.checkpoint, None
            log.info("%s is offered on demand.", name)
        else:
            error = str(message) if isinstance(message, SlackwaterError) else f"The check of {name} {exit_text}."
            offer.failure = Backoff.after(error, offer.failure)
            log.warning("%s cannot be offered on demand. %s", name, error)

"""A scenario's figures against their targets, and the table of them."""

import math
from dataclasses import dataclass

from benchmarks.isolation.bystander import Figures

MAX_LIVE_RATIO, MIN_SHARE, MAX_WEBHOOK_DELAY_S, MAX_PEAK_MB = 1.5, 0.8, 2.0, 500
MAX_KEPT_MB = 64
"""Memory has fallen again once it is within this much of what it was before."""

HEADER = f"""\
| A does | Backend | First token (alone, beside A, ms) | Per token (the same) | Queued rate over fair share \
(tokens/s) | Webhook, s later | Gateway MB: before, peak, after | A got |
|---|---|---|---|---|---|---|---|
| Target | | at most {MAX_LIVE_RATIO} | at most {MAX_LIVE_RATIO} | at least {MIN_SHARE} \
| at most {MAX_WEBHOOK_DELAY_S:g} | peak under {MAX_PEAK_MB}, after within {MAX_KEPT_MB} of before | |"""


@dataclass(frozen=True)
class Row:
    name: str
    backend: str
    share: float | None
    alone: Figures
    beside: Figures
    memory_mb: tuple[float, float, float]
    """Before, at the peak, and afterwards."""
    got: str
    as_expected: bool

    def cells(self) -> dict[str, tuple[str, bool]]:
        """Each figure as text, and whether it meets its target."""
        alone, beside, (before, peak, after) = self.alone, self.beside, self.memory_mb
        rates = f"({alone.queued_tokens_per_s:,.0f}, {beside.queued_tokens_per_s:,.0f})"
        queued = f"outranked {rates}", True
        if self.share:
            ratio = beside.queued_tokens_per_s / (alone.queued_tokens_per_s * self.share or math.nan)
            queued = f"{ratio:.2f} {rates}", ratio >= MIN_SHARE
        later_s = beside.webhook_s - alone.webhook_s
        # The event waits for B's item, which A's work outranks in the same way.
        webhook = f"{later_s:.2f}" if self.share or later_s <= MAX_WEBHOOK_DELAY_S else "outranked"
        errors = [*alone.errors, *beside.errors]
        return {
            "first token": _latency(alone.first_token_s, beside.first_token_s),
            "per token": _latency(alone.per_token_s, beside.per_token_s),
            "queued rate": queued,
            "webhook": (webhook, not self.share or -math.inf < later_s <= MAX_WEBHOOK_DELAY_S),
            "memory": (f"{before:.0f}, {peak:.0f}, {after:.0f}", peak < MAX_PEAK_MB and after <= before + MAX_KEPT_MB),
            "outcome": ("; ".join([self.got, *errors[:1]]).replace("|", "\\|"), self.as_expected and not errors),
        }

    def misses(self) -> list[str]:
        return [f"{self.name}: {figure}" for figure, (_, met) in self.cells().items() if not met]

    def __str__(self) -> str:
        cells = (text if met else f"**{text}**" for text, met in self.cells().values())
        return f"| `{self.name}` | {self.backend} | {' | '.join(cells)} |"


def _latency(alone_s: float, beside_s: float) -> tuple[str, bool]:
    ratio = beside_s / alone_s
    return f"{ratio:.2f} ({1000 * alone_s:,.0f}, {1000 * beside_s:,.0f})", 0 < ratio <= MAX_LIVE_RATIO

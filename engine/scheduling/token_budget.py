"""The most tokens that a step may have, which shrinks for a while after the device has run out of memory."""

_REGROW_EVERY = 100  # The budget doubles each time this many steps have fitted.


class TokenBudget:
    """Sync and queued work each have one, so that a queued item that never fits leaves live steps their size."""

    def __init__(self, most: int) -> None:
        self.tokens = self._most = most
        self._fitted = 0

    def step_fitted(self) -> None:
        self._fitted += 1
        if not self._fitted % _REGROW_EVERY:
            self.tokens = min(2 * self.tokens, self._most)

    def halve(self, failed_tokens: int) -> None:
        self.tokens, self._fitted = max(failed_tokens // 2, 1), 0

    def reset(self) -> None:
        """The smallest possible step did not fit either, so the step's size was not the cause."""
        self.tokens = self._most

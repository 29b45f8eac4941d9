"""The texts that wait for an encoder, batched by length so that a step has little padding."""

from bisect import bisect_left, insort
from collections import deque
from typing import NamedTuple

from slackwater.engine.inputs import PoolingRequest

# A step's padding may be this share of its real tokens, plus this many tokens.
_PADDING_SHARE, _PADDING_TOKENS = 0.06, 32


class TextRef(NamedTuple):
    length: int
    request_id: int
    number: int
    """Which of the request's texts it is."""


class LengthQueue:
    """One tier's texts. A step takes the text whose turn it is, and those nearest to it in length."""

    def __init__(self, round_robin: bool) -> None:
        """Accounts take turns. With `round_robin` so do an account's requests, which otherwise finish in order."""
        self._round_robin = round_robin
        self._by_length: list[TextRef] = []
        self._by_account: dict[bytes, dict[int, deque[TextRef]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_length)

    def add(self, request: PoolingRequest) -> None:
        texts = [TextRef(len(text.token_ids), request.id, number) for number, text in enumerate(request.texts)]
        self._by_account.setdefault(request.account, {})[request.id] = deque(sorted(texts))
        for text in texts:
            insort(self._by_length, text)

    def remove_request(self, request: PoolingRequest) -> None:
        self.remove(list(self._forget(request.account, request.id)))

    def remove(self, texts: list[TextRef]) -> None:
        for text in texts:
            if (at := self._find(text)) is not None:
                del self._by_length[at]

    def next_batch(self, token_budget: int) -> list[TextRef]:
        """The texts stay in the queue until they are removed, so a step can be dropped."""
        texts, first = self._by_length, self._next_in_turn()
        low = bisect_left(texts, first)
        high, tokens = low + 1, first.length
        while True:  # Widen texts[low:high] by one, on the side that adds less padding.
            options = []
            for start, stop in ((low - 1, high), (low, high + 1)):
                if start < 0 or stop > len(texts):
                    continue
                real = tokens + texts[start if start < low else high].length
                padded = texts[stop - 1].length * (stop - start)
                if padded <= min(token_budget, real * (1 + _PADDING_SHARE) + _PADDING_TOKENS):
                    options.append((padded - real, start, stop, real))
            if not options:
                return texts[low:high]
            _, low, high, tokens = min(options)

    def _next_in_turn(self) -> TextRef:
        """The shortest remaining text of the next account's first request that has any."""
        while True:
            account, requests = next(iter(self._by_account.items()))
            request_id, own = next(iter(requests.items()))
            while own and self._find(own[0]) is None:
                own.popleft()
            if own:
                break
            self._forget(account, request_id)
        self._by_account[account] = self._by_account.pop(account)
        if self._round_robin:
            requests[request_id] = requests.pop(request_id)
        return own[0]

    def _forget(self, account: bytes, request_id: int) -> deque[TextRef]:
        requests = self._by_account.get(account, {})
        texts = requests.pop(request_id, deque())
        if not requests:
            self._by_account.pop(account, None)
        return texts

    def _find(self, text: TextRef) -> int | None:
        at = bisect_left(self._by_length, text)
        return at if self._by_length[at : at + 1] == [text] else None

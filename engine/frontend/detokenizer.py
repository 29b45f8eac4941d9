"""Turns a stream of tokens back into text, up to a stop string."""

from functools import partial

from slackwater.engine.frontend.output_parser import start_of_partial
from slackwater.engine.frontend.tokenizer import CONTEXT_TOKENS, Tokenizer

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Detokenizer:
    """Gives text as soon as it is certain: never part of a character, nor what may yet become a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: tuple[str, ...],
        continues: list[int],
        *,
        markers: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """`continues` is a raw prompt that the output follows. `markers` keeps the thinking and tool call tags.

        No stop string is looked for in the text of the first `min_tokens` tokens.
        """
        self._decode = partial(tokenizer.decode, markers=markers)
        self._stop, self._until_stops = stop, min_tokens
        self._window = continues[-CONTEXT_TOKENS:]  # some tokens already decoded, then those that are not yet
        while "\ufffd" in tokenizer.decode(self._window):  # Half a character at its start would garble what follows.
            del self._window[0]
        self._read = len(self._window)
        self._held = ""
        self.stop_sequence: str | None = None
        """The stop string that ended the text, once one has."""

    def push(self, token_id: int | None, *, last: bool) -> str:
        if token_id is not None:
            self._window.append(token_id)
        text = self._held + self._decode_new(last)
        if self._until_stops:
            self._until_stops -= 1
            return text
        if found := [(index, stop) for stop in self._stop if (index := text.find(stop)) >= 0]:
            end, self.stop_sequence = min(found)
            return text[:end]
        certain = len(text) if last else min((start_of_partial(text, stop) for stop in self._stop), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def _decode_new(self, last: bool) -> str:
        before, after = self._decode(self._window[: self._read]), self._decode(self._window)
        unfinished = after.endswith("\ufffd") and len(self._window) - self._read < 4 * _LONGEST_CHARACTER
        if (unfinished and not last) or len(after) <= len(before):
            return ""
        self._window = self._window[self._read :]
        self._read = len(self._window)
        return after[len(before) :]

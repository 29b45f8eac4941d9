"""The engine's log probabilities as a client reads them: an answer's, and those of a prompt that is echoed."""

from collections.abc import Iterable
from dataclasses import replace

from slackwater.core.requests import GenerateRequest
from slackwater.core.results import Candidate, Delta, TokenLogprob
from slackwater.engine.frontend.tokenizer import CONTEXT_TOKENS, Tokenizer
from slackwater.engine.outputs import DecoderOutput, PromptLogprobs


def token_logprob(
    tokenizer: Tokenizer, token_id: int, logprob: float, top: Iterable[tuple[int, float]]
) -> TokenLogprob:
    def candidate(token_id: int, logprob: float) -> Candidate:
        text, token_bytes = tokenizer.token(token_id)
        return Candidate(text, logprob, token_bytes)

    return TokenLogprob.of(candidate(token_id, logprob), [candidate(*each) for each in top])


class Echo:
    """The deltas that repeat a prompt. Its log probabilities go out a step at a time, so no delta is large."""

    def __init__(self, tokenizer: Tokenizer, request: GenerateRequest, token_ids: list[int]) -> None:
        """It decodes a prompt of token ids, so make it in a tokenizer's thread."""
        self._tokenizer, self._token_ids, self._choices = tokenizer, token_ids, request.choices
        text = request.text or tokenizer.decode_all(token_ids)
        first = () if request.sampling.logprobs is None else (self._first_token(text),)
        self._start: Delta | None = Delta(text=text, logprobs=first)
        self._position = 1

    def before(self, output: DecoderOutput) -> list[Delta]:
        """What every choice gets at this output of the engine, ahead of any token that it has."""
        delta, self._start = self._start, None
        if isinstance(output, PromptLogprobs):
            delta = delta or Delta()
            delta = replace(delta, logprobs=delta.logprobs + self._entries(output))
        return [replace(delta, index=index) for index in range(self._choices)] if delta else []

    def _entries(self, output: PromptLogprobs) -> tuple[TokenLogprob, ...]:
        first, self._position = self._position, self._position + len(output.logprobs)
        tops = map(zip, output.top_token_ids.tolist(), output.top_logprobs.tolist())
        rows = zip(self._token_ids[first : self._position], output.logprobs.tolist(), tops, strict=True)
        return tuple(token_logprob(self._tokenizer, *row) for row in rows)

    def _first_token(self, text: str) -> TokenLogprob:
        """A tokenizer may begin with a BOS token, or a space, that the text lacks."""
        entries = [token_logprob(self._tokenizer, each, 0.0, ()) for each in self._token_ids[:CONTEXT_TOKENS]]
        head = b"".join(entry.chosen.to_bytes() for entry in entries).decode(errors="ignore")
        hidden = next((start for start in range(len(head)) if text.startswith(head[start:][: len(text)])), 0)
        return replace(entries[0], unscored=True, hidden_characters=hidden)

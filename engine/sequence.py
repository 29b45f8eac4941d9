"""Keeps the import path and the arguments that `Sequence` had in release 73b6fa9.

Nothing in the engine uses this file. The scheduler's `Sequence` is in `engine/scheduling/sequence.py`.
"""

from typing import Any

from slackwater.core.requests import Tier
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.scheduling import sequence


class Sequence(sequence.Sequence):
    def __init__(
        self, id: int, tier: Tier, salt: bytes, tokens: list[int], max_length: int, *args: Any, **options: Any
    ) -> None:
        """The other arguments are those of `GenerationRequest`."""
        super().__init__(GenerationRequest(id, tier, salt, tokens, max_length, *args, **options))

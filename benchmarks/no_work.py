"""A real worker process whose backend does no work. The model `encoder` gives a vector, and any other the prompt."""

from collections.abc import AsyncGenerator

import numpy as np
import uvloop

from slackwater.core.requests import EncodeRequest, Request, Tier
from slackwater.core.results import Delta, PoolingOutput, Usage
from slackwater.core.settings import DEFAULT_SLOTS, Settings
from tests.support.scripted import ScriptedBackend, prompt_of, work_as_a_process

WIDTH = 384


class NoWork(ScriptedBackend):
    def __init__(self, settings: Settings) -> None:
        super().__init__(
            name := settings.model[0],
            slots=settings.slots or DEFAULT_SLOTS,
            task="embed" if name == "encoder" else "generate",
        )
        self._dice = np.random.default_rng(0)

    async def generate(
        self, request: Request, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        if isinstance(request, EncodeRequest):
            yield Delta(
                usage=Usage(1),
                pooling_output=PoolingOutput(Usage(1), (self._dice.random(WIDTH, np.float32).tobytes(),)),
            )
        else:
            text = '{"topic": "login", "urgent": false}' if request.schema else prompt_of(request)
            yield Delta(0, text, finish_reason="stop", usage=Usage(1, 0, 1), structured=bool(request.schema))


if __name__ == "__main__":
    uvloop.run(work_as_a_process(NoWork))

"""A scripted worker on which three prompts are poisonous. It exits with `KILLED` when one of them has ended it."""

import asyncio
import os
from collections.abc import AsyncGenerator

from slackwater.core.requests import GenerateRequest, Tier
from slackwater.core.results import Delta, Usage
from slackwater.workers.main import EngineDied
from tests.support.scripted import ScriptedBackend, prompt_of, work_as_a_process

KILLS_ENGINE, KILLS_WORKER, UNSTORABLE = "!die", "!kill-worker", "!unstorable"
KILLED = 70


class PoisonedBackend(ScriptedBackend):
    def generate(
        self, request: GenerateRequest, tier: Tier, account: str, *, alone: bool = False
    ) -> AsyncGenerator[Delta, None]:
        self.seen.clear()  # It would otherwise keep every request of a long run.
        if (prompt := prompt_of(request)) == KILLS_WORKER:
            os._exit(KILLED)
        return _unstorable() if prompt == UNSTORABLE else super().generate(request, tier, account, alone=alone)


async def _unstorable() -> AsyncGenerator[Delta, None]:
    yield Delta(0, UNSTORABLE, finish_reason="stop", usage=Usage(2**64 - 1, 0, 1))


if __name__ == "__main__":
    token_s = float(os.environ["SCRIPTED_TOKEN_S"])
    try:
        asyncio.run(work_as_a_process(lambda given: PoisonedBackend(slots=given.slots, token_s=token_s)))
    except EngineDied:
        raise SystemExit(KILLED) from None

"""A real worker process whose backend does no work: it answers at once, with the prompt."""

from collections.abc import AsyncGenerator

import uvloop

from slackwater.core.requests import GenerateRequest, Tier
from slackwater.core.results import Delta, Usage
from tests.scripted import ScriptedBackend, prompt_of, work_as_a_process


class NoWork(ScriptedBackend):
    async def generate(self, request: GenerateRequest, tier: Tier, account: str) -> AsyncGenerator[Delta, None]:
        yield Delta(0, prompt_of(request), finish_reason="stop", usage=Usage(1, 0, 1))


if __name__ == "__main__":
    uvloop.run(work_as_a_process(lambda settings: NoWork(settings.model[0], slots=settings.slots)))

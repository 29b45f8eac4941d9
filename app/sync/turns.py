"""Runs the prompts of one call as many at a time as the replicas take, and merges their answers."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from slackwater.core.errors import Kind, RequestError
from slackwater.core.results import Delta
from slackwater.protocol.common.choices import merge_choices

_Deltas = AsyncGenerator[list[Delta], None]


class PromptTurns:
    """Every prompt is sent at once. One that finds no room waits for another to finish, and takes its place.

    Only the workers know their limits, so the width of a turn is learnt from their refusals. The call is refused when
    there is no room for even one prompt.
    """

    def __init__(self, prompts: Sequence[Callable[[], _Deltas]], choices_each: int) -> None:
        """Each of `prompts` sends its prompt anew whenever it is called."""
        self._prompts, self._choices_each = prompts, choices_each
        self._width = len(prompts)
        self._places = asyncio.Semaphore(self._width)
        self._yet_to_begin = set(range(len(prompts)))

    async def answer(self) -> _Deltas:
        """Nothing is passed on until the first turn has begun, so that a bad prompt in it gets an error status."""
        answers = [self._in_turn(number) for number in range(len(self._prompts))]
        buffered: list[Delta] = []
        async with aclosing(merge_choices(answers, choices_each=self._choices_each)) as arrivals:
            async for number, deltas in arrivals:
                self._yet_to_begin.discard(number)
                buffered += deltas
                if not self._yet_to_begin:
                    yield buffered
                    buffered = []

    async def _in_turn(self, number: int) -> _Deltas:
        begun = False
        while not begun:
            await self._places.acquire()
            try:
                async with aclosing(self._prompts[number]()) as answer:
                    async for deltas in answer:
                        begun = True
                        yield deltas
            except RequestError as error:
                if begun or error.failure.kind is not Kind.NO_CAPACITY or self._width == 1:
                    raise
                self._width -= 1  # Its place is not given back.
                self._yet_to_begin.discard(number)
        self._places.release()

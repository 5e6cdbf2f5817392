"""Making one trip to the database for the like requests of many callers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from greenroom.core.futures import Background

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Batcher(Generic[Item, Outcome]):
    """A function of many items, for callers that have one each.

    The items that come in one turn of the event loop share a call. After an error each is tried alone, so that it fails
    nobody else.
    """

    def __init__(self, work: Callable[[Sequence[Item]], Awaitable[Sequence[Outcome]]]) -> None:
        self._work = work
        self._waiting: list[tuple[Item, asyncio.Future[Outcome]]] = []
        self._serving = Background()

    async def __call__(self, item: Item) -> Outcome:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._begin)
        self._waiting.append((item, outcome := loop.create_future()))
        result: Outcome = await outcome
        return result

    def _begin(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._serving.start(self._serve(waiting))

    async def _serve(self, waiting: Sequence[tuple[Item, "asyncio.Future[Outcome]"]]) -> None:
        try:
            outcomes = await self._work([item for item, _ in waiting])
        except Exception as error:
            if len(waiting) > 1:
                await asyncio.gather(*(self._serve([each]) for each in waiting))
            elif not (future := waiting[0][1]).cancelled():
                future.set_exception(error)
        else:
            for (_, future), outcome in zip(waiting, outcomes, strict=True):
                if not future.cancelled():
                    future.set_result(outcome)

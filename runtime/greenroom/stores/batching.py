"""Making one trip to the database for the like requests of many callers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from greenroom.core.futures import resolve

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Batcher(Generic[Item, Outcome]):
    """A function of many items, for callers that have one each.

    An item that comes while the function is at work waits for the next call, so nobody gets an answer from before they
    asked. After an error each is tried alone, so that it fails nobody else.
    """

    def __init__(self, work: Callable[[Sequence[Item]], Awaitable[Sequence[Outcome]]]) -> None:
        self._work = work
        self._waiting: list[tuple[Item, asyncio.Future[Outcome]]] = []
        self._serving: asyncio.Task[None] | None = None

    async def __call__(self, item: Item) -> Outcome:
        self._waiting.append((item, outcome := asyncio.get_running_loop().create_future()))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve_all())
        result: Outcome = await outcome
        return result

    async def _serve_all(self) -> None:
        while waiting := [(item, outcome) for item, outcome in self._waiting if not outcome.cancelled()]:
            self._waiting = []
            await self._serve(waiting)

    async def _serve(self, waiting: Sequence[tuple[Item, "asyncio.Future[Outcome]"]]) -> None:
        try:
            outcomes = await self._work([item for item, _ in waiting])
        except Exception as error:
            if len(waiting) == 1:
                resolve(waiting[0][1], error)
            else:
                await asyncio.gather(*(self._serve([each]) for each in waiting))
        else:
            for (_, future), outcome in zip(waiting, outcomes, strict=True):
                resolve(future, outcome)

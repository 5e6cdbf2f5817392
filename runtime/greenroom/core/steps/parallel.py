"""Parallel work that can pause."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from greenroom.core.frame import Frame
from greenroom.core.futures import cancel_and_wait, error_of
from greenroom.core.signals import Paused, most_urgent

T = TypeVar("T")


class Siblings:
    """A group of parallel tasks. A paused one carries on as soon as it is answered, while any other still works."""

    def __init__(self, frame: Frame) -> None:
        self._journal = frame.env.journal
        self._working = self._waiting = 0

    def start(self, work: Callable[[], Awaitable[T]]) -> "asyncio.Task[T]":
        self._working += 1
        return asyncio.create_task(self._persist(work))

    async def _persist(self, work: Callable[[], Awaitable[T]]) -> T:
        journal = self._journal
        while True:
            try:
                return await work()
            except Paused as paused:
                pause = paused
            finally:
                self._working -= 1
                if not self._working and self._waiting:
                    # This wakes the paused members, which now have nobody to wait with.
                    journal.learn([])
            waiting_on = [journal.interrupts[each.id] for each in pause.composite.interrupts]
            while all(journal.interrupts[each.id].is_open for each in waiting_on):
                if not self._working:
                    raise pause
                self._waiting += 1
                await journal.changed.wait()
                self._waiting -= 1
            self._working += 1


async def together(frame: Frame, works: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run all to their end, whatever happens to any, and return their results in order."""
    if len(works) <= 1:
        return [await works[0]()] if works else []
    siblings = Siblings(frame)
    tasks = [siblings.start(work) for work in works]
    try:
        await asyncio.wait(tasks)
    finally:
        await cancel_and_wait(tasks)
    if raised := [error for task in tasks if (error := error_of(task))]:
        raise most_urgent(frame.address, raised)
    return [task.result() for task in tasks]

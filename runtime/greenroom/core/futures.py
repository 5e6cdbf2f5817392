"""Holding tasks, waiting for them, and ending them cleanly."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


class Background(set["asyncio.Task[None]"]):
    """Tasks that nobody awaits. Each is held until it ends, which the event loop would not do."""

    def start(self, work: Coroutine[Any, Any, None], context: Context | None = None) -> "asyncio.Task[None]":
        self.add(task := asyncio.create_task(work, context=context))
        task.add_done_callback(self.discard)
        return task


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    """False if it has not been set in this time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False


def error_of(task: "asyncio.Future[T]") -> BaseException | None:
    return asyncio.CancelledError() if task.cancelled() else task.exception()


async def cancel_and_wait(tasks: "Iterable[asyncio.Future[T]]") -> None:
    """Leave no task behind: each gets to record how far it came."""
    if unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.gather(*unfinished, return_exceptions=True)


def call_in_thread(call: Callable[[], T]) -> T:
    """What an executor runs."""
    try:
        return call()
    except StopIteration as error:
        # A future cannot carry this one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error

"""Ending tasks cleanly, and reading how they ended."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def error_of(task: "asyncio.Future[T]") -> BaseException | None:
    return asyncio.CancelledError() if task.cancelled() else task.exception()


async def cancel_and_wait(tasks: "Sequence[asyncio.Future[T]]") -> None:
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

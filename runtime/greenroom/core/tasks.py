"""Ending asyncio tasks cleanly."""

import asyncio
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def error_of(task: "asyncio.Future[T]") -> BaseException | None:
    return asyncio.CancelledError() if task.cancelled() else task.exception()


async def cancel_and_wait(tasks: "Sequence[asyncio.Future[T]]") -> None:
    """Leave no task behind: each gets to record how far it came."""
    if unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.gather(*unfinished, return_exceptions=True)

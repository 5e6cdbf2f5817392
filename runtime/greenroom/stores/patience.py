"""Waiting out a database that is busy or restarting."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from greenroom.schema.errors import StoreError

T = TypeVar("T")
PATIENCE_SECONDS = 30.0


class Unavailable(StoreError):
    """The same request may well succeed in a moment."""


async def patiently(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    clock = asyncio.get_running_loop().time
    give_up_at, delay = clock() + seconds, 0.01
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            if clock() >= give_up_at:
                raise StoreError(str(error)) from None
        await asyncio.sleep(delay)
        delay = min(delay * 2, 0.5)

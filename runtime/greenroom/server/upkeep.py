"""What a server does besides answering: it keeps its Runner open and working."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from greenroom.runner.runner import Runner
from greenroom.schema.errors import Conflict, GreenroomError, InvalidInput

logger = logging.getLogger("greenroom")


@asynccontextmanager
async def kept_up(runner: Runner[Any, Any]) -> AsyncIterator[None]:
    """A Runner that is open already is left open."""
    async with AsyncExitStack() as cleanup:
        try:
            _ = runner.store
        except GreenroomError:
            await cleanup.enter_async_context(runner)
        async with runner.working():
            yield


def log_failure(task: asyncio.Task[Any]) -> None:
    """For a run that nobody awaits. A refusal has already gone to the client."""
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, InvalidInput | Conflict):
        logger.warning("A run could not be driven: %s", error)

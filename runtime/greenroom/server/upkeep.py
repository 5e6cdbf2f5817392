"""What a server does besides answering: it keeps its Runner open, and takes over runs whose owner died."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from greenroom.runner.runner import Runner
from greenroom.schema.errors import Conflict, GreenroomError, InvalidInput, StoreError

RECOVER_SECONDS = 3.0
logger = logging.getLogger("greenroom")


@asynccontextmanager
async def kept_up(runner: Runner[Any, Any]) -> AsyncIterator[None]:
    """A Runner that is open already is left open."""
    async with AsyncExitStack() as cleanup:
        try:
            _ = runner.store
        except GreenroomError:
            await cleanup.enter_async_context(runner)
        recovering = asyncio.create_task(_keep_recovering(runner))
        try:
            yield
        finally:
            recovering.cancel()
            await asyncio.wait([recovering])


async def _keep_recovering(runner: Runner[Any, Any]) -> None:
    """Once is not enough: a dead owner's runs are free only when its lease has run out."""
    following: dict[tuple[str, str], asyncio.Task[Any]] = {}
    while True:
        following = {name: task for name, task in following.items() if not task.done()}
        try:
            for run in await runner.recover():
                run.task.add_done_callback(log_failure)
                # A queued run has no owner either, so each round finds it again.
                if following.setdefault((run.tenant, run.id), run.task) is not run.task:
                    run.task.cancel()
        except StoreError as error:
            logger.warning("Runs could not be recovered, and will be tried again: %s", error)
        await asyncio.sleep(RECOVER_SECONDS)


def log_failure(task: asyncio.Task[Any]) -> None:
    """For a run that nobody awaits. A refusal has already gone to the client."""
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, InvalidInput | Conflict):
        logger.warning("A run could not be driven: %s", error)

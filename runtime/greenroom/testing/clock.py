"""Moving time on in a test."""

import asyncio
import time
from datetime import timedelta
from typing import Self

from greenroom.core import clock
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.runner.client.operations import Operations
from greenroom.schema.errors import Conflict, InvalidInput
from greenroom.stores.entities import WORKING

_POLL_SECONDS = 0.01


class Clock:
    """A clock that a test can put forward. In its `with` block, waits, schedules and deadlines go by it.

    It holds for this process, so the Runner needs `host="local"`.
    """

    def __init__(self) -> None:
        self._ahead = 0.0

    def __enter__(self) -> Self:
        self._outer, clock.now = clock.now, self.now
        return self

    def __exit__(self, *_: object) -> None:
        clock.now = self._outer

    def now(self) -> float:
        return time.time() + self._ahead

    def advance(self, span: float | timedelta) -> None:
        if (seconds := span.total_seconds() if isinstance(span, timedelta) else span) < 0:
            raise InvalidInput("A clock only goes forward.")
        self._ahead += seconds

    async def until_waiting(self, runner: Operations, run_id: str, *, tenant: str = DEFAULT_TENANT) -> None:
        """Return once the run has done all that is due, and waits. Raises Conflict if it pauses or ends instead."""
        while True:
            row = await runner.store.find(tenant, run_id)
            if row and row.status not in WORKING and (row.wake_at is None or row.wake_at > self.now()):
                if row.status != "waiting":
                    raise Conflict(f"Run {run_id} is {row.status}, and not waiting.")
                return
            await asyncio.sleep(_POLL_SECONDS)

"""Calling `on_interrupt`: at least once for each interrupt, and only once when nothing fails."""

import asyncio
import contextvars
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from time import monotonic

from greenroom.core.functions import call_anywhere
from greenroom.core.futures import cancel_and_wait, wait_for_event
from greenroom.schema.errors import StoreError
from greenroom.stores.entities import LEASE_SECONDS, Notice
from greenroom.stores.protocol import Store

OnInterrupt = Callable[..., object]
MAX_CALLS = 64
SWEEP_SECONDS = LEASE_SECONDS / 4
CLOSE_SECONDS = 5.0
logger = logging.getLogger("greenroom")


class Notifier:
    """The caller of one Runner's handler.

    A call is made under a claim in the store, which is renewed while the handler works and settled when it returns.
    If it raises or the process dies, the claim lapses, and the next sweep of any Runner finds the interrupt again.
    """

    def __init__(self, store: Store, roots: Sequence[str], handler: OnInterrupt) -> None:
        self._store, self._roots, self._handler = store, roots, handler
        self._wants_tenant = "tenant" in inspect.signature(handler).parameters
        self._new: list[Notice] = []
        self._calls: dict[asyncio.Task[None], Notice] = {}
        self._changed, self._closing = asyncio.Event(), False
        self._swept_at, self._is_behind = -math.inf, False
        self._working = asyncio.create_task(self._work(), context=contextvars.Context())

    def add(self, notice: Notice) -> None:
        """An interrupt that was raised here need not wait for a sweep."""
        self._new.append(notice)
        self._changed.set()

    async def close(self) -> None:
        self._closing = True
        self._changed.set()
        await asyncio.wait([self._working], timeout=CLOSE_SECONDS)
        await cancel_and_wait([self._working, *self._calls])

    async def _work(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._sweep()
                await self._call_new()
            except StoreError as error:
                logger.warning("on_interrupt has to wait for the store. %s", error)
            if self._closing and not (self._calls or self._new):
                return
            await wait_for_event(self._changed, SWEEP_SECONDS)

    async def _sweep(self) -> None:
        if is_due := monotonic() - self._swept_at >= SWEEP_SECONDS:
            self._swept_at = monotonic()
            if self._calls:
                await self._store.keep_notices(list(self._calls.values()), delivered=False)
        if (is_due or self._is_behind) and len(self._new) < MAX_CALLS and not self._closing:
            found = await self._store.due_notices(self._roots, MAX_CALLS)
            self._new += found
            self._is_behind = len(found) == MAX_CALLS

    async def _call_new(self) -> None:
        while batch := self._new[: MAX_CALLS - len(self._calls)]:
            for notice in await self._store.claim_notices(batch):
                self._calls[call := asyncio.create_task(self._call(notice))] = notice
                call.add_done_callback(self._calls.pop)
                call.add_done_callback(lambda _: self._changed.set())
            del self._new[: len(batch)]

    async def _call(self, notice: Notice) -> None:
        extra = {"tenant": notice.tenant} if self._wants_tenant else {}
        try:
            await call_anywhere(self._handler, notice.interrupt.interrupt(notice.run_id), **extra)
            await self._store.keep_notices([notice], delivered=True)
        except Exception:
            logger.exception("on_interrupt failed for run %r, and will be called again.", notice.run_id)

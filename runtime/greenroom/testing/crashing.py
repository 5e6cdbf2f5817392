"""Crashing a Runner at a chosen write to its store, without ending the process."""

import asyncio
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

import uvloop

from greenroom.compose.runnable import Runnable
from greenroom.core.journal.inbox import UNTAKEN
from greenroom.core.placement import Placement
from greenroom.runner.client.schedule import Schedule
from greenroom.runner.host import Host, LocalHost
from greenroom.runner.runner import Runner
from greenroom.schema.errors import HostError, StoreError
from greenroom.stores.entities import Verdict, Write
from greenroom.stores.protocol import Store

T = TypeVar("T")
Side = Literal["before", "after"]
_CRASHED = "The process has crashed."
_WHOLE_WRITES = {"create", "claim", "take", "answer", "send", "signal", "write_note", "next_tick"}
_WHOLE_WRITES |= {"take_children", "answer_tree"}


class Point(NamedTuple):
    """One write to the store: a record's phase and address, or the name of a Store method.

    Which records share a commit depends on timing, so each record is a point. `number` counts equal ones, from 1.
    """

    action: str
    address: str
    number: int

    def __str__(self) -> str:
        what = f"the {self.action!r} record of {self.address}" if self.address else f"the store's {self.action!r}"
        return what if self.number == 1 else f"{what} (number {self.number})"


class Process:
    """A Runner, or several, on an event loop of its own, standing in for a process that can crash.

    `crash_at` is shown each point, from any thread, and says on which side of it to crash, if on either.
    `stored` lists the points that reached the store.
    """

    def __init__(self, store: Path, crash_at: Callable[[Point], Side | None] = lambda _: None) -> None:
        self.stored: list[Point] = []
        self.crashed = self._stopped = False
        self._store, self._crash_at = store, crash_at
        self._seen: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()
        self._loop = _Loop()
        self._ended = asyncio.Event()

    def run(
        self,
        root: Runnable[Any, Any],
        use: Callable[..., Awaitable[T]],
        deps: Callable[[], Any] | None = None,
        schedules: Sequence[Schedule] = (),
        runners: int = 1,
    ) -> T | None:
        """What `use` gives, or None if the process crashed or was stopped first. It is given so many Runners.

        By then every task and thread that the Runner started is over, and its leases are released.
        """
        made = [_MortalRunner(self, root, store=self._store, deps=deps, schedules=schedules) for _ in range(runners)]
        with asyncio.Runner(loop_factory=lambda: self._loop) as loop:
            try:
                return loop.run(self._serve(made, use))
            finally:
                loop.run(self._loop.wind_down())

    def stop(self) -> None:
        """Leave the Runner's `async with` block in good order, as Ctrl-C does. Any thread may call this."""
        self._stopped = True
        self.call_soon(self._ended.set)

    def call_soon(self, callback: Callable[[], object]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)

    async def _serve(self, runners: Sequence["_MortalRunner"], use: Callable[..., Awaitable[T]]) -> T | None:
        async with AsyncExitStack() as opened:
            using = asyncio.ensure_future(use(*[await opened.enter_async_context(each) for each in runners]))
            using.add_done_callback(lambda _: self._ended.set())
            await self._ended.wait()
            using.cancel()
            if self.crashed:
                await asyncio.gather(*(each.host.kill() for each in runners))
            await asyncio.gather(using, return_exceptions=True)
        return None if self.crashed or using.cancelled() else using.result()

    def report_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """The errors that a crash or a stop leaves unread would have died with a real process."""
        if not (self.crashed or self._stopped):
            loop.default_exception_handler(context)

    def require_alive(self) -> None:
        if self.crashed:
            raise StoreError(_CRASHED)

    def reach(self, action: str, address: str = "") -> Side | None:
        """Note a write that is about to be made. If a side is returned, no other write starts from now on."""
        with self._lock:
            self.require_alive()
            self._seen[action, address] += 1
            point = Point(action, address, self._seen[action, address])
            side = self._crash_at(point)
            if side != "before":
                self.stored.append(point)
            self.crashed = side is not None
        return side

    def crash(self) -> StoreError:
        self.stop()
        return StoreError(_CRASHED)


class _Loop(uvloop.Loop):
    """An event loop that knows which threads are working for it."""

    def __init__(self) -> None:
        super().__init__()
        self._threads: set[asyncio.Future[Any]] = set()

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> "asyncio.Future[T]":  # type: ignore[override]
        thread = asyncio.ensure_future(super().run_in_executor(executor, func, *args))
        self._threads.add(thread)
        thread.add_done_callback(self._threads.discard)
        return asyncio.shield(thread)

    async def wind_down(self) -> None:
        """A thread cannot be killed, so it is waited for. Otherwise it could act in the middle of a recovery."""
        while (tasks := asyncio.all_tasks() - {asyncio.current_task()}) or self._threads:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks | self._threads, timeout=0.05)


class _MortalStore:
    """A Store that takes no more writes once its process has crashed."""

    def __init__(self, store: Store, process: Process) -> None:
        self._store, self._process = store, process
        self._owners: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)

        async def write(*args: Any, **kwargs: Any) -> Any:
            if not (side := self._process.reach(name)):
                return await method(*args, **kwargs)
            if side == "after":
                await method(*args, **kwargs)
            raise self._process.crash()

        return write if name in _WHOLE_WRITES else method

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        self._process.require_alive()
        for index, write in enumerate(writes):
            records = [*write.records, *([write.settlement.ending] if write.settlement else [])]
            for position, record in enumerate(records):
                if side := self._process.reach(record.phase, record.address):
                    kept = position + (side == "after")
                    cut = replace(write, records=records[:kept], snapshots=[], withdrawn=[], settlement=None)
                    # The answers stand, but not their numbers, which may rest on records that are cut off.
                    cut.taken = [replace(each, number=UNTAKEN) for each in write.taken]
                    await self._store.commit([*writes[:index], write if kept == len(records) else cut])
                    raise self._process.crash()
        return await self._store.commit(writes)

    async def renew(self, owner: str) -> None:
        self._owners.add(owner)
        if not self._process.crashed:
            await self._store.renew(owner)

    async def release(self, owner: str, *which: Any) -> None:
        if not self._process.crashed:
            await self._store.release(owner, *which)

    async def close(self) -> None:
        # This stands for the time in which a dead owner's lease runs out.
        for owner in self._owners if self._process.crashed else ():
            await self._store.release(owner)
        await self._store.close()


class _MortalHost(LocalHost):
    """A local host whose workers can all be killed at once, for good."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._killed = False

    async def start_worker(self, name: str, placement: Placement) -> None:
        if self._killed:
            raise HostError(_CRASHED)
        await super().start_worker(name, placement)

    async def kill(self) -> None:
        self._killed = True
        await asyncio.gather(*map(self.stop_worker, list(self._workers)))


class _MortalRunner(Runner):
    def __init__(self, process: Process, root: Runnable[Any, Any], **options: Any) -> None:
        super().__init__(root, host="local", drain=5, **options)
        self._process = process

    async def _open_store(self) -> Store:
        # Each of the Runner's loops opens the store.
        asyncio.get_running_loop().set_exception_handler(self._process.report_error)
        return cast(Store, _MortalStore(await super()._open_store(), self._process))

    def _local_host(self) -> Host:
        self.host = _MortalHost(self._catalog, self._open_store)
        return self.host

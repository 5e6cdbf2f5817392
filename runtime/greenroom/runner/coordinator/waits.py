"""A claimed run's mailbox, and the ending of its waits."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from greenroom.core import clock
from greenroom.core.journal.inbox import STEERING, InterruptRecord, Signal, TimedOut, pack_entry
from greenroom.core.journal.protocol import HoldWait
from greenroom.runner.coordinator.ledger import Ledger
from greenroom.stores.entities import MAX_UNREAD_SIGNALS
from greenroom.stores.protocol import Store

# How long a function stays in memory for a time that is near, or for the next of a series of messages.
HOLD_SECONDS = 0.25
# Meanwhile the store is asked for messages from other processes, at intervals that start here and double.
_FIRST_POLL_SECONDS = 0.008
_SIGNALS_PER_READ = 64
_TIMED_OUT = pack_entry(TimedOut())


@dataclass(slots=True)
class _Queue:
    """The messages of one name that have been read from the store and not yet received."""

    signals: deque[Signal] = field(default_factory=deque)
    read_to: int = 0
    # The count of alerts at which the store had no more.
    emptied_at: int = -1


class Waits:
    """The answerer of one run's waits. It writes through the ledger, so a message is used up with its wait's record."""

    def __init__(
        self,
        store: Store,
        ledger: Ledger,
        pass_on: Callable[[Sequence[InterruptRecord]], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._store, self._ledger, self._pass_on, self._is_stopping = store, ledger, pass_on, is_stopping
        self.steering: list[bytes] = []
        self.closing = self._is_busy = False
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self._alerts = 0
        # The waits whose functions are in memory, each with what rouses it.
        self._held: dict[str, asyncio.Event] = {}
        self._reading = asyncio.Lock()

    async def serve(self, request: HoldWait) -> None:
        """Return once the wait has ended, or is not worth keeping its function for."""
        time, wait = asyncio.get_running_loop().time, request.wait
        give_up_at, interval = time() + HOLD_SECONDS, _FIRST_POLL_SECONDS
        roused = self._held[request.interrupt] = asyncio.Event()
        try:
            while not (self.closing or self._is_stopping()):
                await self.end_due()
                left, due_in = give_up_at - time(), inf if wait.until is None else wait.until - clock.now()
                is_near = due_in <= left or (wait.signal and self._is_busy)
                if request.interrupt not in self._ledger.interrupts.open or left <= 0 or not is_near:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(interval, left, due_in)):
                        await roused.wait()
                        return
                self.alert()
                interval *= 2
        finally:
            self._held.pop(request.interrupt, None)

    def alert(self) -> None:
        """The store may have new messages."""
        self._alerts += 1

    async def end_due(self) -> None:
        """End each wait that has a message or whose time has come, in the order in which they began."""
        async with self._reading:
            waits = [(each, wait) for each in self._ledger.open_interrupts() if (wait := each.asked.wait)]
            now, ended = clock.now(), []
            if any(wait.until is not None and wait.until <= now for _, wait in waits):
                self.alert()
            for name, count in Counter(wait.signal for _, wait in waits if wait.signal).items():
                await self._read(name, count)
            for raised, wait in waits:
                if raised.id not in self._ledger.interrupts.open:
                    continue
                if wait.signal and (signals := self._queues[wait.signal].signals):
                    self._is_busy, signal = True, signals.popleft()
                    ended.append(self._end(raised, signal.answer, signal.id))
                elif wait.until is not None and wait.until <= now:
                    ended.append(self._end(raised, _TIMED_OUT, None))
            if ended:
                self._pass_on(ended)

    async def read_steering(self) -> None:
        """Steering is never used up: the agent counts what it has read, and the session keeps the rest."""
        async with self._reading:
            await self._read(STEERING, MAX_UNREAD_SIGNALS)
            self.steering = [each.answer for each in self._queues[STEERING].signals]

    def _end(self, raised: InterruptRecord, answer: bytes, signal: str | None) -> InterruptRecord:
        if roused := self._held.get(raised.id):
            roused.set()
        return self._ledger.take(raised, answer, signal, is_news=roused is None)

    async def _read(self, name: str, wanted: int) -> None:
        queue, alerts, limit = self._queues[name], self._alerts, max(wanted, _SIGNALS_PER_READ)
        if len(queue.signals) < wanted and queue.emptied_at != alerts:
            found = await self._store.signals(self._ledger.row.key, name, queue.read_to, limit)
            queue.signals += found.values()
            queue.read_to = max(found, default=queue.read_to)
            queue.emptied_at = alerts if len(found) < limit else -1

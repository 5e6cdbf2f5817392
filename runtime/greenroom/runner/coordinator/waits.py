"""A claimed run's mailbox, and the ending of its waits."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf

from greenroom.core import clock
from greenroom.core.futures import wait_for_event
from greenroom.core.journal.inbox import InterruptRecord, Signal, TimedOut, pack_entry
from greenroom.core.journal.records import Snapshot, Wait
from greenroom.core.steps.waits import WaitService
from greenroom.runner.coordinator.ledger import Ledger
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


class Waits(WaitService):
    """The answerer of one run's waits. It writes through the ledger, so a message is used up with its wait's record."""

    def __init__(
        self,
        store: Store,
        ledger: Ledger,
        pass_on: Callable[[Sequence[InterruptRecord]], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._store, self._ledger, self._pass_on, self._is_stopping = store, ledger, pass_on, is_stopping
        self.closing = self._is_busy = False
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        # A run that has been sent nothing starts as if each of its queues had been found empty.
        self._alerts = 0 if ledger.row.inbox_count else _Queue().emptied_at
        # The names that the run last looked for in vain.
        self._expected: set[str] = set()
        # The waits whose functions are in memory, each with what rouses it.
        self._held: dict[str, asyncio.Event] = {}
        self._reading = asyncio.Lock()

    async def fold(self, snapshot: Snapshot, interrupts: Sequence[str]) -> None:
        self._ledger.fold(snapshot, interrupts)

    async def has_missed(self) -> bool:
        """Whether a message has come since the run looked for it in vain. It is told once, and must then look again."""
        missed = {name for name in list(self._expected) if await self._look(name)}
        self._expected -= missed
        return bool(missed)

    async def has_unread(self, name: str) -> bool:
        if not (found := await self._look(name)):
            self._expected.add(name)
        return found

    async def _look(self, name: str) -> bool:
        async with self._reading:
            await self._read(name, 1)
            return bool(self._queues[name].signals)

    async def hold(self, interrupt: str, wait: Wait) -> None:
        """Return once the wait has ended, or is not worth keeping its function for."""
        time = asyncio.get_running_loop().time
        give_up_at, interval = time() + HOLD_SECONDS, _FIRST_POLL_SECONDS
        roused = self._held[interrupt] = asyncio.Event()
        try:
            # A wait that takes no time holds up no stop, and must not bring one forward.
            while wait.is_instant or not (self.closing or self._is_stopping()):
                await self.end_due()
                left, due_in = give_up_at - time(), inf if wait.until is None else wait.until - clock.now()
                is_near = due_in <= left or (wait.signal and self._is_busy)
                if interrupt not in self._ledger.interrupts.open or left <= 0 or not is_near:
                    return
                if await wait_for_event(roused, min(interval, left, due_in)):
                    return
                self.alert()
                interval *= 2
        finally:
            self._held.pop(interrupt, None)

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
            for name, count in Counter(wait.signal for _, wait in waits if wait.signal is not None).items():
                await self._read(name, count)
            for raised, wait in waits:
                if raised.id not in self._ledger.interrupts.open:
                    continue
                if wait.signal is not None and (signals := self._queues[wait.signal].signals):
                    self._is_busy, signal = True, signals.popleft()
                    ended.append(self._end(raised, signal.answer, signal.id))
                elif wait.until is not None and wait.until <= now:
                    ended.append(self._end(raised, _TIMED_OUT, None))
            if ended:
                self._pass_on(ended)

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

"""What a running step can ask of the Runner."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from greenroom.core.addresses import digest
from greenroom.core.journal.records import InterruptRecord, Past, Record, Snapshot, within
from greenroom.core.placement import Call

SafePoint = Literal["after_model", "after_tools"]
CancelMode = Literal["now", "safe_point"] | SafePoint
Channel = Literal["text", "reasoning"]


@dataclass(slots=True)
class RunIdentity:
    """`salt` keeps the keys of two runs apart when they have one id in different stores."""

    run_id: str
    salt: str
    tenant: str = "default"
    session: str | None = None
    version: str | None = None
    values: bytes = b"\x80"

    def key(self, address: str, purpose: str, size: int) -> str:
        return digest(self.salt, address, purpose, size=size).hex()


@dataclass(frozen=True, slots=True)
class StoredValue:
    """A value that no longer fits its type, as a migration hook sees it."""

    address: str
    data: Any
    version: str | None
    problem: str


Migration = Callable[[StoredValue], Any]


@dataclass
class Journal(ABC):
    """One worker's view of a run, limited to the step that it is serving."""

    interrupts: dict[str, InterruptRecord] = field(default_factory=dict)
    migrate: Migration | None = None
    cancel_mode: CancelMode | None = None
    pausing: bool = False
    limited: bool = False
    # For the root: every message that has been sent to the run while it works, packed.
    steering: Sequence[bytes] = ()
    # 0 while nobody reads events. It changes when a reader joins, who needs the text so far.
    subscription: int = 0
    # By address, what sends a reply's text so far.
    speakers: dict[str, Callable[[], None]] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    _effects: int = 0
    _after_effects: Callable[[], None] | None = None

    def raise_if_cancelled(self) -> None:
        if self.cancel_mode == "now":
            raise asyncio.CancelledError

    @contextmanager
    def effect_under_way(self) -> Iterator[None]:
        self._effects += 1
        try:
            yield
        finally:
            self._effects -= 1
            if not self._effects and self._after_effects:
                self._after_effects()

    def after_effects(self, stop: Callable[[], None]) -> None:
        """Call `stop` as soon as no effect is running here. It may be called again."""
        self._after_effects = stop
        if not self._effects:
            stop()

    def answered_within(self, address: str) -> int:
        return sum(raised.answer is not None for raised in within(self.interrupts, address))

    def open_within(self, address: str) -> list[InterruptRecord]:
        return [raised for raised in within(self.interrupts, address) if raised.answer is None]

    def learn(self, interrupts: Sequence[InterruptRecord]) -> None:
        for raised in interrupts:
            if raised.answer is not None or raised.id not in self.interrupts:
                self.interrupts[raised.id] = raised
        self.changed.set()
        self.changed = asyncio.Event()

    @abstractmethod
    def append(self, record: Record) -> None:
        """Queue a record. Records commit in the order given."""

    @abstractmethod
    async def commit(self) -> None:
        """Wait until everything appended so far is durable."""

    @abstractmethod
    async def keep_pace(self) -> None:
        """Wait for the store if too much is queued."""

    @abstractmethod
    async def reserve(self, address: str, counts: Sequence[int]) -> None:
        """Take all the Usage that a step's attempt expects from the run's budget, or raise Halt."""

    @abstractmethod
    def save(self, snapshot: Snapshot) -> None: ...

    @abstractmethod
    async def load(self, scope: int) -> tuple[Snapshot | None, list[Record]]: ...

    @abstractmethod
    def show(self, address: str, agent: str, channel: Channel, offset: int, text: str) -> bool:
        """Send readers a piece of text, unless the way is full."""

    @abstractmethod
    async def earlier_turns(self) -> Past:
        """The root's records in the session's earlier runs."""

    @abstractmethod
    async def files(self, request: bytes) -> bytes:
        """Read or change the workspace."""

    @abstractmethod
    async def run_left(self) -> None:
        """Wait until the run has paused, ended, or lost its coordinator."""

    @abstractmethod
    def knows(self, uid: str) -> bool:
        """Whether other workers have this definition. One built during the run exists only here."""

    @abstractmethod
    async def dispatch(self, intent: Record, call: Call) -> Record | None:
        """Commit the intent, run the call elsewhere and return its outcome, or None if that was lost."""

    @abstractmethod
    async def join(self, intent: Record) -> Record | None:
        """Like `dispatch`, for an attempt that may have outlived the worker that started it."""

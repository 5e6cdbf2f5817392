"""What a running step can ask of its run's journal, and the journal of a call that has no Runner."""

import asyncio
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar, TypeVarTuple

from greenroom.core.addresses import ROOT_SCOPE, digest, scope_key
from greenroom.core.journal.inbox import CancelMode, InterruptRecord, Interrupts
from greenroom.core.journal.records import Asked, Past, Record, Snapshot
from greenroom.core.placement import Call
from greenroom.core.signals import Halt
from greenroom.core.tracing import RunTrace
from greenroom.schema.errors import Failure, NeedsRunner
from greenroom.schema.messages import Message

Args = TypeVarTuple("Args")
R = TypeVar("R")
Channel = Literal["text", "reasoning"]
# A method of a service, such as the workspace: something that a run's steps share, and so lives with the coordinator.
# It is found by the name of its class, so take the method from the service's protocol if it has one.
ServiceMethod = Callable[[Any, *Args], Awaitable[R]]
DEFAULT_TENANT = "default"


@dataclass(slots=True)
class RunIdentity:
    """Which run this is. `salt` keeps the keys of two runs apart when they have one id in different stores."""

    run_id: str
    salt: str
    tenant: str = DEFAULT_TENANT
    session: str | None = None
    version: str | None = None
    values: bytes = b"\x80"
    root: str = ""
    trace: RunTrace | None = None
    sample: int = 0
    reuse: str | None = None
    # For a child: its parent's id, and the address from the top of the tree of the step that spawned it.
    parent: str | None = None
    place: str = ""

    def in_tree(self, address: str) -> str:
        """An address as the whole tree knows it."""
        _, slash, below = address.partition("/")
        return f"{self.place}{slash}{below}" if self.place else address

    def interrupt_id(self, address: str, key: str) -> str:
        return digest(self.salt, address, key, size=6).hex()

    def idempotency_key(self, address: str) -> str:
        return digest(self.salt, address, "idempotency", size=16).hex()


@dataclass(slots=True)
class KeptSnapshot(Snapshot):
    """A snapshot that stays on its worker, with the parts that are costly to rebuild as objects in `parts`."""

    parts: Any
    size: int


@dataclass
class Journal:
    """One worker's view of a run, limited to the step that it is serving."""

    # Whether records outlast the process. If not, there is no crash to guard against, and nobody to ask.
    durable: ClassVar[bool] = True

    interrupts: Interrupts = field(default_factory=Interrupts)
    # The interrupts raised here that no `on_pause` has been given yet.
    unannounced: set[str] = field(default_factory=set)
    cancel_mode: CancelMode | None = None
    pausing: bool = False
    limited: bool = False
    deadline: float | None = None
    # 0 while nobody reads events. It changes when a reader joins, who needs the text so far.
    subscription: int = 0
    # For the root: its session's history, to which the records of its model requests can refer.
    earlier_messages: Sequence[Message] = ()
    speaking: set["LiveText"] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    # The addresses of the steps at work here whose outcome would be unknown if they were cut off.
    once: set[str] = field(default_factory=set)
    _effects: int = 0
    _after_effects: Callable[[], None] | None = None

    def raise_if_cancelled(self) -> None:
        if self.cancel_mode == "now":
            raise asyncio.CancelledError

    def effect_began(self, address: str, is_once: bool) -> None:
        self._effects += 1
        if is_once:
            self.once.add(address)

    def effect_ended(self, address: str) -> None:
        self.once.discard(address)
        self._effects -= 1
        if not self._effects and self._after_effects:
            self._after_effects()

    def after_effects(self, stop: Callable[[], None]) -> None:
        """Call `stop` as soon as no effect is running here. It may be called again."""
        self._after_effects = stop
        if not self._effects:
            stop()

    def open_within(self, address: str) -> list[InterruptRecord]:
        return [each for each in self.interrupts.within(address) if each.is_open]

    def learn(self, interrupts: Sequence[InterruptRecord]) -> None:
        for each in interrupts:
            if not each.is_open or each.id not in self.interrupts:
                self.interrupts[each.id] = each
        self.changed.set()
        self.changed = asyncio.Event()

    @abstractmethod
    def append(self, record: Record) -> None:
        """Queue a record. Records commit in the order given."""

    @abstractmethod
    async def load(self, scope: int) -> tuple[Snapshot | None, list[Record]]: ...

    @abstractmethod
    async def request(self, method: ServiceMethod[*Args, R], *args: *Args) -> R:
        """Call the service of the method's class. An error from it halts the run, so a refusal comes as a Failure."""

    # The rest does what is right when there is no store, no reader and no other worker.

    async def reserve(self, address: str, counts: Sequence[int]) -> None:
        """Claim all the Usage that a step's attempt expects. Raises Halt if the run's budget has no room."""

    async def commit(self) -> None:
        """Wait until everything appended so far is durable."""

    async def keep_pace(self) -> None:
        """Wait for the store if too much is queued."""

    def save(self, snapshot: Snapshot) -> None:
        """Queue a snapshot."""

    async def keep(self, snapshot: KeptSnapshot) -> None:
        """Have the next `load` here give this, if there is room for it and the store has no later one."""

    async def earlier_turns(self, since: str | None) -> Past:
        """The root's records in the session's earlier runs, but for any before the run `since`."""
        return Past(ROOT_SCOPE)

    def show(self, address: str, agent: str, channel: Channel, offset: int, text: str) -> bool:
        """Send readers a piece of text, unless the way is full."""
        return True

    async def run_left(self) -> bool:
        """Wait until the run has paused, ended, or lost its coordinator. True if it has not ended."""
        return await asyncio.Event().wait()

    def path_of(self, definition: Any) -> str:
        """The path of names by which every worker knows an agent or a graph that is to be spawned."""
        return ""

    def workers_for(self, uid: str) -> "Workers | None":
        """The way to other workers, if they have this definition. One built during the run exists only here."""
        return None


def unless_refused(reply: R | Failure) -> R:
    """A service's refusal is an ordinary error, which user code may catch."""
    if isinstance(reply, Failure):
        raise reply.exception()
    return reply


class Workers(Protocol):
    """The other workers of a run, as a step reaches them."""

    async def dispatch(self, intent: Record, call: Call) -> Record | None:
        """Commit the intent, run the call elsewhere and return its outcome, or None if that was lost."""

    async def join(self, intent: Record) -> Record | None:
        """Like `dispatch`, for an attempt that may have outlived the worker that started it."""


class LiveText:
    """Text on its way to readers, before the record that holds all of it.

    It sends nothing while nobody reads or the way is full, and catches up when that changes.
    """

    def __init__(self, journal: Journal, address: str, speaker: str) -> None:
        self._journal, self._address, self.speaker = journal, address, speaker
        self._pieces: dict[Channel, list[str]] = {}
        # For each channel: how many pieces, and how many characters, have been sent.
        self._sent: dict[Channel, tuple[int, int]] = {}
        self._subscription = 0

    def __enter__(self) -> Self:
        self._journal.speaking.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.speaking.remove(self)

    def restart(self) -> None:
        self._pieces, self._sent = {}, {}

    def add(self, channel: Channel, text: str) -> None:
        if text:
            self._pieces.setdefault(channel, []).append(text)

    def show(self) -> None:
        journal = self._journal
        if not journal.subscription:
            return
        if journal.subscription != self._subscription:
            self._subscription, self._sent = journal.subscription, {}
        for channel, pieces in self._pieces.items():
            count, offset = self._sent.get(channel, (0, 0))
            if count < len(pieces):
                text = "".join(pieces[count:])
                if journal.show(self._address, self.speaker, channel, offset, text):
                    self._sent[channel] = len(pieces), offset + len(text)


class MemoryJournal(Journal):
    """A journal that keeps the records of unfinished steps, so that a retry keeps what has finished inside them."""

    durable = False

    def __init__(self, *services: object) -> None:
        super().__init__()
        self._services = {type(each).__name__: each for each in services}
        self._scopes: dict[int, list[Record]] = defaultdict(list)

    def append(self, record: Record) -> None:
        if isinstance(asked := record.payload, Asked):
            need = "has to wait" if asked.wait else f"needs an answer ({asked.kind})"
            message = f"{record.address} {need}. Run it with Runner(...), which can pause."
            raise Halt(Failure(NeedsRunner.code, message, record.address))
        # Nothing tries the root again, or a step that is done.
        if record.scope != ROOT_SCOPE:
            self._scopes[record.scope].append(record)
        if record.phase == "done" and self._scopes:
            self._scopes.pop(scope_key(record.address), None)

    async def load(self, scope: int) -> tuple[None, list[Record]]:
        return None, self._scopes.get(scope, [])

    async def request(self, method: ServiceMethod[*Args, R], *args: *Args) -> R:
        return await method(self._services[method.__qualname__.partition(".")[0]], *args)

"""How a Runner, its coordinator and its workers talk: typed method calls, sent as msgpack batches.

A message is a method of the far side's handler. A coordinator is called through its own classes, and calls back
through `ToCaller` and `ToWorker`, so it imports neither side.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from functools import partial
from inspect import isawaitable
from itertools import count
from operator import attrgetter
from typing import Any, Protocol, TypeVar, TypeVarTuple, cast, get_args

import msgpack
import uvloop

from greenroom.core.journal.inbox import CancelMode, InterruptRecord, Signal
from greenroom.core.journal.protocol import Channel, RunIdentity
from greenroom.core.journal.records import FileChange, Past, Record, Snapshot, Spending, Wait
from greenroom.core.placement import Call, Placement
from greenroom.core.steps.children import ChildState
from greenroom.core.tracing import RunTrace
from greenroom.limits.permits import Demand
from greenroom.runner.reports import Report
from greenroom.schema.errors import Failure, HostError
from greenroom.schema.usage import Limits
from greenroom.stores.entities import Claimant, NewRun, RunRow, UsageByAgent

Args = TypeVarTuple("Args")
R = TypeVar("R")
logger = logging.getLogger("greenroom")
# The share of a core at which a worker has no room for more work.
SATURATED = 0.8
# Past this much unsent data the link is congested, and senders hold back what can be caught up on.
BUFFER_BYTES = 4 << 20
# A busy loop's turn is long. The far side starts on this many messages without waiting for its end.
MESSAGES_PER_WRITE = 48
_SURROGATES = "surrogatepass"
_REPLY, _ERROR, _CANCEL = "=", "!", "x"


@dataclass(slots=True)
class Settings:
    """A coordinator's settings. Without `roots`, runs can be queued and cancelled but not run.

    `drain` is how many seconds effects in progress get to finish when the Runner stops.
    """

    store: str
    claimant: Claimant
    roots: dict[str, Placement] = field(default_factory=dict)
    can_kill: bool = False
    drain: float = 0
    # The budget of a run that has none of its own.
    limits: Limits | None = None
    # By path, where a child runs if that is not with the root of its tree.
    children: dict[str, Placement] = field(default_factory=dict)
    # The placements that have no pool of their own, and whose pool each uses.
    shared: dict[Placement, Placement] = field(default_factory=dict)


@dataclass(slots=True)
class TaskUpdate:
    """What a running task must know about its run."""

    interrupts: list[InterruptRecord]
    cancel_mode: CancelMode | None
    subscription: int
    pausing: bool
    limited: bool
    # With a cancel_mode of "now": how long effects that have begun get to finish.
    grace: float = 0
    deadline: float | None = None


@dataclass(slots=True)
class Assignment:
    """One attempt at a step, for a worker to make."""

    task: int
    run: RunIdentity
    intent: Record
    call: Call
    update: TaskUpdate


@dataclass(slots=True)
class Reply:
    """A dispatched step's outcome, or None if it was lost, and the interrupts inside it."""

    outcome: Record | None
    interrupts: list[InterruptRecord]


@dataclass(slots=True)
class Delta:
    """Text at `offset` in a reply. The coordinator sets `cursor`."""

    address: str
    agent: str
    channel: Channel
    offset: int
    text: str
    cursor: int = 0


@dataclass(slots=True)
class Ending:
    """How a run stands when work on it stops."""

    record: Record
    usage: UsageByAgent
    open_interrupts: list[InterruptRecord]
    is_waiting: bool = False


WIRE_TYPES: tuple[type, ...] = (
    *(Record, Delta, Reply, Call, Placement, Assignment, TaskUpdate, RunIdentity),
    *(InterruptRecord, Snapshot, NewRun, RunRow, Ending, Failure, Past, Spending),
    *(FileChange, Demand, RunTrace, Signal, Wait, ChildState, *get_args(Report)),
)


def _values_of(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    # A record's body travels packed, so that the coordinator need not read it.
    get = attrgetter(*(names := ["packed" if each.name == "payload" else each.name for each in fields(kind)]))
    return get if len(names) > 1 else lambda value: (get(value),)


_FIELDS = {kind: (code, _values_of(kind)) for code, kind in enumerate(WIRE_TYPES)}


class ToCaller(Protocol):
    """What a coordinator asks of the caller."""

    def publish(self, tenant: str, run_id: str, items: Sequence[Record | Delta]) -> None:
        """With no items, the run has moved in another process."""

    def report(self, report: Report) -> None: ...

    def row_left(self, tenant: str, job: str, run_id: str, outcome: Ending | Failure) -> None:
        """A row of a job has paused or ended here, or could not be written."""

    async def start_worker(self, name: str, placement: Placement) -> None: ...

    async def stop_worker(self, name: str) -> None: ...


class ToWorker(Protocol):
    """What a coordinator tells a worker."""

    def assign(self, assignment: Assignment) -> None: ...

    def update(self, task: int, update: TaskUpdate) -> None: ...

    def note_throttling(self, endpoint: str) -> None: ...

    async def ping(self) -> None:
        """Show that the worker is still running."""

    async def settle(self) -> None:
        """Let callbacks finish and connections close, before the Runner closes."""


class Disconnected(HostError):
    """The other side is gone. It may or may not have acted on the request."""


def resolve(future: "asyncio.Future[R]", outcome: R | Exception) -> None:
    """Give a result or an error to whoever still waits for it."""
    if not future.done():
        future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)


def resolved(reply: R | Exception) -> "asyncio.Future[R]":
    """For a handler that must act before the next message is read, as a coroutine would not, and then reply."""
    future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
    resolve(future, reply)
    return future


def _encode(value: object) -> dict[int, Any]:
    # Messages hold no other map with integer keys: user data travels as packed bytes.
    code, values = _FIELDS[type(value)]
    return {code: values(value)}


def _decode(data: dict[Any, Any]) -> Any:
    for code, values in data.items():
        return WIRE_TYPES[code](*values) if type(code) is int else data
    return data


def _new_packer() -> msgpack.Packer:
    return msgpack.Packer(default=_encode, unicode_errors=_SURROGATES)


def _new_unpacker() -> msgpack.Unpacker:
    return msgpack.Unpacker(
        object_hook=_decode, strict_map_key=False, unicode_errors=_SURROGATES, use_list=False, max_buffer_size=0
    )


class Mailbox(asyncio.Protocol):
    """A connection that calls methods of the far side's `handler`. They start in order; none waits for another."""

    def __init__(self) -> None:
        self.handler: object = None
        self.congested = False
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._packer, self._unpacker, self._received = _new_packer(), _new_unpacker(), 0
        self._outgoing: list[bytes] = []
        self._tickets = count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Future[Any]] = {}

    def tell(self, method: Callable[[Any, *Args], object], *args: *Args) -> None:
        self._post(0, method.__name__, args)

    async def ask(self, method: Callable[[Any, *Args], Awaitable[R]], *args: *Args) -> R:
        if self.closed.done():
            raise Disconnected("The connection to an actor is closed.")
        ticket = next(self._tickets)
        self._post(ticket, method.__name__, args)
        reply = self._asked[ticket] = self._loop.create_future()
        try:
            return cast(R, await reply)
        finally:
            if self._asked.pop(ticket, None):
                self._post(ticket, _CANCEL, None)

    def close(self) -> None:
        if self._transport:
            self._flush()
            self._transport.abort()
        self.connection_lost(None)

    def _post(self, ticket: int, name: str, payload: Any) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(message := self._packer.pack((ticket, name, payload)))
        # A packer or an unpacker keeps a buffer of about twice its largest message.
        if len(message) > BUFFER_BYTES:
            self._packer = _new_packer()
        if len(self._outgoing) >= MESSAGES_PER_WRITE:
            self._flush()

    def _flush(self) -> None:
        batch, self._outgoing = self._outgoing, []
        if batch and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(batch))

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        self._received += len(data)
        for ticket, name, payload in self._unpacker:
            if BUFFER_BYTES < self._received == self._unpacker.tell():
                self._unpacker, self._received = _new_unpacker(), 0
            if name == _CANCEL:
                if work := self._serving.get(ticket):
                    work.cancel()
            elif name not in (_REPLY, _ERROR):
                self._serve(ticket, name, payload)
            elif reply := self._asked.pop(ticket, None):
                resolve(reply, payload if name == _REPLY else payload.exception())

    def _serve(self, ticket: int, name: str, args: Any) -> None:
        try:
            result = getattr(self.handler, name)(*args)
        except Exception as error:
            if not ticket:
                logger.exception("Handling %s failed", name)
            self._post(ticket, _ERROR, Failure.of(error))
            return
        if ticket and isawaitable(result):
            work = self._serving[ticket] = asyncio.ensure_future(result)
            work.add_done_callback(partial(self._reply, ticket))

    def _reply(self, ticket: int, work: "asyncio.Future[Any]") -> None:
        del self._serving[ticket]
        if work.cancelled():
            self._post(ticket, _ERROR, Failure.cancelled("The request was cancelled."))
        elif error := work.exception():
            self._post(ticket, _ERROR, Failure.of(error))
        else:
            self._post(ticket, _REPLY, work.result())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(BUFFER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        resolve(self.closed, None)
        asked, self._asked = self._asked, {}
        for reply in asked.values():
            resolve(reply, Disconnected("The connection to an actor was lost."))

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self, name: str) -> None:
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with self._runner:
            self._loop.run_forever()

    def submit(self, work: Coroutine[Any, Any, R]) -> "Future[R]":
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

"""Where execution stands: the engine's side of a Context, and what belongs to one entry into a step."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeVar

from pydantic import ValidationError

from greenroom.core.addresses import scope_key
from greenroom.core.callbacks.handlers import CallbackDispatcher, Registered
from greenroom.core.codec import Coder, explain, unpack
from greenroom.core.journal import records
from greenroom.core.journal.protocol import Journal, RunIdentity
from greenroom.core.journal.recorder import Recorder, StoredValue
from greenroom.core.journal.records import Asked, Done, Failed, Record, Snapshot, Stopped, Suspended
from greenroom.core.resources import Resources
from greenroom.core.signals import Halt, Paused
from greenroom.core.steps.identity import Program
from greenroom.core.steps.matching import CallMatcher
from greenroom.core.streams import Pipe
from greenroom.schema.errors import DefinitionError, Failure, Misfit
from greenroom.schema.events import StepKind
from greenroom.schema.messages import Message

T = TypeVar("T")
# The pause that this task or thread has run into. If it catches that, it still gets no further.
met_pause: ContextVar[Paused | None] = ContextVar("greenroom_pause", default=None)


class Pending(Coroutine[Any, Any, T]):
    """What `ctx.ask` and `ctx.step` return: work that makes a forgotten `await` an error, where Python only warns.

    It is in `unawaited` until it is begun or closed.
    """

    def __init__(self, method: str, work: Callable[[], Coroutine[Any, Any, T]], unawaited: "list[Pending[Any]]"):
        self._method, self._work, self._unawaited = method, work, unawaited
        self._coroutine: Coroutine[Any, Any, T] | None = None
        unawaited.append(self)

    def _begun(self) -> Coroutine[Any, Any, T]:
        if self._coroutine is None:
            self._unawaited.remove(self)
            self._coroutine = self._work()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._begun().__await__()

    def send(self, value: Any) -> Any:
        return self._begun().send(value)

    def throw(self, *error: Any) -> Any:
        return self._begun().throw(*error)

    def close(self) -> None:
        self._begun().close()

    def __bool__(self) -> NoReturn:
        """As an ordinary coroutine, an unasked question would pass for a yes."""
        raise self.forgotten()

    def forgotten(self) -> DefinitionError:
        return DefinitionError(
            f"ctx.{self._method}(...) was not awaited, so it did nothing. "
            f"Put `await` before it or, in a function that is not async, use ctx.{self._method}_sync."
        )


class ChildRecords:
    """The records of the steps directly inside one step, by address. `latest` is in the order in which they ended."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self.latest: dict[str, Record] = {}
        self.intents: dict[str, Record] = {}

    def note(self, record: Record) -> None:
        self.latest.pop(record.address, None)
        self.latest[record.address] = record
        if record.phase == "started":
            self.intents[record.address] = record

    def forget(self, address: str) -> None:
        self.latest.pop(address, None)
        self.intents.pop(address, None)


@dataclass(slots=True)
class OutcomeDraft:
    """What a step's outcome will record, as its work fills it in."""

    done: Done
    usage: records.Spending | None = None
    # The text of a reply that was cut off.
    partial: str = ""
    # Whether the user's function has returned, so that a failure from here on does not mean that it had no effect.
    returned: bool = False
    # Whether it has been entered, is not idempotent, and has not shown that it expects to restart.
    cannot_restart: bool = False
    callee_failed: bool = False
    # Whether it has come past a wait, whose answer may not be in the store yet.
    waited: bool = False
    # An Agent's messages, as its loop left them.
    history: Sequence[Message] | None = None
    # A model step's requests, and the blobs that they refer to.
    requests: list[records.StoredRequest] | None = None
    blobs: dict[bytes, bytes] | None = None

    def record(self, intent: Record, body: Done | Failed | Suspended | Stopped) -> Record:
        """However the step ended, what it used and asked of a model goes on record."""
        body.requests, record = self.requests, intent.then(body, self.usage)
        record.blobs = self.blobs
        return record


@dataclass(slots=True)
class LastRequest:
    """The latest model request among a scope's steps, of which the next is stored as an edit."""

    address: str
    outcome: Done
    # What the model was set up with, the hash of the blob that holds that, and its digest.
    given: object
    setup: bytes
    setup_digest: bytes
    messages: Sequence[Message]
    digests: list[bytes]
    prompt_token_ids: list[int] = field(default_factory=list)


@dataclass(slots=True)
class StreamEnds:
    """How a step is joined to the streams around it."""

    outlet: Pipe | None = None
    # Waits until the stream that the step reads is on record.
    upstream: Callable[[], Awaitable[Any]] | None = None
    # Whether the step's chunks are to be recorded; and, once it has returned, those that its value was joined from.
    keeps_chunks: bool = False
    chunks: Sequence[Any] = ()
    # Steps inside this one that have handed their output on and may still be producing it.
    pipes: list[Pipe] = field(default_factory=list)


class CallTracker:
    """The calls that a step's user code has under way. The step neither outruns them nor hides their pauses."""

    def __init__(self, streams: StreamEnds) -> None:
        self.own_task = asyncio.current_task()
        self.pauses: list[Paused] = []
        self.unawaited: list[Pending[Any]] = []
        self._streams, self._abandoned = streams, False
        self._unfinished: dict[asyncio.Future[None], tuple[asyncio.Task[Any] | None, Pipe | None]] = {}

    async def track(self, work: Callable[[], Awaitable[T]], outlet: Pipe | None = None) -> T:
        if (met := met_pause.get()) in self.pauses:
            raise met
        if self._abandoned:
            raise asyncio.CancelledError
        finished = asyncio.get_running_loop().create_future()
        self._unfinished[finished] = asyncio.current_task(), outlet
        try:
            if self._streams.upstream:
                await self._streams.upstream()
            return await work()
        except Paused as paused:
            pause = paused
        finally:
            del self._unfinished[finished]
            finished.set_result(None)
        self.pauses.append(pause)
        met_pause.set(pause)
        # A TaskGroup would cancel the work beside this, so that gets to start and to finish first.
        await asyncio.sleep(0)
        await self.settled()
        raise pause

    async def settled(self) -> None:
        while self._unfinished:
            for _, outlet in self._unfinished.values():
                # Its reader may be the very code that waits here.
                if outlet:
                    outlet.unleash()
            await asyncio.wait(self._unfinished)

    async def abandon(self) -> None:
        """The step will be entered again, so a task or thread that this entry left behind must take no more steps."""
        self._abandoned = True
        for task, _ in self._unfinished.values():
            if task and not task.cancelling():
                task.cancel()
        await self.settled()


@dataclass(slots=True)
class PassedWaits:
    """The packed answers of a function's ended waits, by interrupt. Those `unfolded` are in no snapshot yet."""

    scope: int
    answers: dict[str, bytes] = field(default_factory=dict)
    unfolded: list[str] = field(default_factory=list)


class Scope:
    """One entry into a step.

    `generation` is how often the step has failed. A failure inside it is replayed within a generation,
    and tried again in the next.
    """

    last_request: LastRequest | None = None
    intent: Record | None = None

    def __init__(self, address: str, generation: int = 0, outlet: Pipe | None = None) -> None:
        self.address, self.generation, self.is_restart = address, generation, False
        # Where the failure arose that ended the last entry.
        self.failed_at = ""
        self.outcome, self.streams = OutcomeDraft(Done()), StreamEnds(outlet)
        self.tracker = CallTracker(self.streams)

    # Most steps hold no others, and so need none of these.
    @cached_property
    def key(self) -> int:
        return scope_key(self.address)

    @cached_property
    def records(self) -> ChildRecords:
        return ChildRecords()

    @cached_property
    def calls(self) -> CallMatcher:
        return CallMatcher()

    @cached_property
    def waits(self) -> PassedWaits:
        # No step has this address, since a "#" in a name is escaped.
        return PassedWaits(scope_key(f"{self.address}/#waits"))

    async def load(self, journal: Journal) -> None:
        """Read what earlier entries recorded."""
        self.records.snapshot, loaded = await journal.load(self.key)
        self.is_restart = True
        steps = [record for record in loaded if record.kind != "run"]
        for record in steps:
            if record.phase not in ("interrupt", "retracted"):
                self.records.note(record)
        self.calls = CallMatcher(steps, journal.interrupts)
        # The wait at which the others were last folded is still among the records.
        has_waited = any(record.phase == "interrupt" and record.read(Asked).wait for record in reversed(steps))
        if has_waited and (folded := (await journal.load(self.waits.scope))[0]):
            self.waits.answers = unpack(folded.body)


@dataclass(frozen=True, slots=True)
class Environment:
    """What all frames of one run share on one worker."""

    run: RunIdentity
    values: Mapping[str, Any]
    journal: Journal
    recorder: Recorder
    program: Program
    dispatcher: CallbackDispatcher
    resources: Resources
    # While an agent takes a turn of a Chat: the address of the first turn, which stands for them all.
    chat: str | None = None


# A tuple, like Step: each step makes several, and a frozen dataclass is slower to make.
class Frame(NamedTuple):
    """A place in a run, and what code there can see. It never changes: a deeper place gets a frame of its own."""

    env: Environment
    scope: Scope
    address: str
    # The round of the invocation around it, or 0 outside its nodes.
    round: int = 0
    agent: str = ""
    state: Any = None
    callbacks: Registered = ()
    # By `output_key`, the outputs of the agents before this point, as plain data.
    outputs: Mapping[str, Any] = {}
    # Whether a function above cannot restart, so that an operator's pause must wait for it.
    must_finish: bool = False

    def __repr__(self) -> str:
        return f"Frame({self.address!r})"

    @property
    def is_root(self) -> bool:
        """Whether this is the root of its own run, which may be a child."""
        return "/" not in self.address

    @property
    def place(self) -> str:
        """The address from the top of the tree. Children have like addresses, so what they share is keyed by this."""
        return self.env.run.in_tree(self.address)

    @property
    def is_top(self) -> bool:
        """Whether this is the root of the whole tree, which alone has the session's history and hears from a person."""
        return "/" not in self.place

    @property
    def latest(self) -> Record | None:
        """The last record of the step at this address."""
        return self.scope.records.latest.get(self.address)

    def at(self, name: str, round: int | None = None) -> "Frame":
        """A deeper address in the same scope."""
        return self._moved(self.scope, f"{self.address}/{name}", self.round if round is None else round)

    def enter(self, failures: int = 0, outlet: Pipe | None = None) -> "Frame":
        """The frame inside the step at this address."""
        return self._moved(Scope(self.address, failures, outlet), self.address, 0)

    def seeing(self, state: Any, callbacks: Registered = ()) -> "Frame":
        """The same place, with this state and these further callbacks."""
        env, scope, address, round, agent, _, outer, outputs, must_finish = self
        return Frame(env, scope, address, round, agent, state, outer + callbacks, outputs, must_finish)

    def _moved(self, scope: Scope, address: str, round: int) -> "Frame":
        env, _, _, _, agent, state, callbacks, outputs, must_finish = self
        return Frame(env, scope, address, round, agent, state, callbacks, outputs, must_finish)

    async def run(self, work: "Work[T]") -> T:
        """Do work here. Calls that it makes without a Context, such as `invoke`, belong to this frame."""
        outer = current_frame.set(self)
        try:
            return await work(self)
        finally:
            current_frame.reset(outer)

    def record(self, kind: StepKind, body: records.Body) -> Record:
        scope = self.scope
        return Record(scope.key, self.round, self.address, kind, body.phase, body, generation=scope.generation)

    def identify(self, name: str, input: Mapping[str, Any], key: Any = None, function: Any = None) -> records.CallId:
        return self.env.program.identify(name, input, self.env.recorder.redactor, key, function)

    def rebuild(self, codec: Coder[T], data: Any) -> T:
        """Load a recorded value through today's types, with the migration hook as a second chance."""
        recorder = self.env.recorder
        try:
            return recorder.load(codec, data)
        except ValidationError as error:
            problem = f"{error.title}: {explain(error)}"
        if recorder.migrate:
            try:
                return codec.load(recorder.migrate(StoredValue(self.address, data, self.env.run.version, problem)))
            except Exception as error:
                reason = explain(error) if isinstance(error, ValidationError) else repr(error)
                problem += f", and after migration: {reason}"
        raise self.misfit(f"a stored value no longer fits {problem}", ", or give the Runner a migrate= hook")

    def misfit(self, problem: str, other_fix: str = "") -> Halt:
        version = f" (version {self.env.run.version})" if self.env.run.version else ""
        message = f"At {self.address}, {problem}. Resume the run with the code that started it{version}{other_fix}."
        return Halt(Failure(Misfit.code, message, self.address))


Work = Callable[[Frame], Awaitable[T]]

current_frame: ContextVar[Frame | None] = ContextVar("greenroom_frame", default=None)


def current_traceparent() -> str | None:
    """The span that the calling code is in, in the W3C's form."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    span = trace.get_current_span().get_span_context()
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}" if span.is_valid else None

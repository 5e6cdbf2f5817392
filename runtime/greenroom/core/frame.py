"""Where execution stands: the engine's side of a Context."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from greenroom.core.addresses import scope_key, segment
from greenroom.core.callbacks.dispatcher import CallbackDispatcher
from greenroom.core.callbacks.handlers import Registered
from greenroom.core.codec import MAX_VALUE_BYTES, Coder, explain
from greenroom.core.journal.protocol import Journal, RunIdentity, StoredValue
from greenroom.core.journal.records import Phase, Record, Snapshot
from greenroom.core.resources import Resources
from greenroom.core.signals import Halt, Paused
from greenroom.core.steps.pending import Pending
from greenroom.limits.permits import Permits
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import DefinitionError, Failure, Misfit
from greenroom.schema.events import StepKind
from greenroom.workspace.table import FileTable

if TYPE_CHECKING:
    from greenroom.core.streams.pipes import Pipe

T = TypeVar("T")
# The pause that this task or thread has run into. If it catches that, it still gets no further.
met_pause: ContextVar[Paused | None] = ContextVar("greenroom_pause", default=None)


@dataclass
class Environment:
    """What all frames of one run share on one worker. Outside a Runner there is no journal."""

    run: RunIdentity
    values: dict[str, Any]
    journal: Journal | None = None
    deps: Any = None
    dispatcher: CallbackDispatcher = field(default_factory=CallbackDispatcher)
    resources: Resources = field(default_factory=Resources)
    # The workspace, when there is no journal to hold it.
    files: FileTable = field(default_factory=FileTable)
    permits: Permits | None = None
    redactor: Redactor = field(default_factory=Redactor)


class Scope:
    """One entry into a step, and the records of the steps directly inside it.

    `generation` is how often this step has failed. A failure inside it is replayed within a generation,
    and tried again in the next.
    """

    round = 0
    snapshot: Snapshot | None = None
    # With `notes`, what the step's own outcome will record besides its value.
    usage: list[Any] | None = None
    # Where the step's chunks go, and how to wait until the stream that it reads is on record.
    outlet: "Pipe | None" = None
    upstream: Callable[[], Awaitable[Any]] | None = None
    # Whether the step's chunks are to be recorded; and, once it has returned, those that its value was joined from.
    keeps_chunks = False
    chunks: Sequence[Any] = ()
    outcome_limit = MAX_VALUE_BYTES
    # Whether the function has read its saved state, and so may skip ahead; and its latest answered question.
    may_skip = False
    question: str | None = None
    # Whether the function may rightly go another way than before, as when a step that failed is tried again.
    may_diverge = False
    # With no journal: whether a step inside this one has begun work that must not repeat.
    has_unrecorded_effect = False
    # Whether the user's function has returned, so that a failure from here on does not mean that it had no effect.
    returned = False
    _abandoned = False

    def __init__(self, address: str, generation: int = 0) -> None:
        self.address = address
        self.generation = generation
        self.latest: dict[str, Record] = {}
        self.intents: dict[str, Record] = {}
        self.notes: dict[str, Any] = {}
        self.pauses: list[Paused] = []
        self.unawaited: list[Pending[Any]] = []
        self._unfinished: dict[asyncio.Future[None], tuple[asyncio.Task[Any] | None, Pipe | None]] = {}

    @cached_property
    def key(self) -> int:
        return scope_key(self.address)

    @cached_property
    def pipes(self) -> "list[Pipe]":
        """Steps inside this one that have handed their output on and may still be producing it."""
        return []

    @cached_property
    def file_changes(self) -> dict[str, Counter[str]]:
        """By address, the changes to the workspace that have been asked for since this entry."""
        return defaultdict(Counter)

    @cached_property
    def answered(self) -> dict[str, Record]:
        """The questions that this entry has come past, each with the record that raised it."""
        return {}

    @cached_property
    def _visits(self) -> Counter[str]:
        return Counter()

    @cached_property
    def _visitors(self) -> dict[str, object]:
        return {}

    def visit(self, name: str) -> str:
        self._visits[name] += 1
        return segment(name, self._visits[name])

    def visit_alone(self, name: str) -> str:
        """Branches that shared a name would be numbered by a race, and could swap results on a replay."""
        visitor = asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()
        if self._visitors.setdefault(name, visitor) is not visitor:
            raise DefinitionError(
                f"Parallel branches both run {name!r}, so a replay could not tell them apart. "
                "Put each branch's work in a ctx.step with a name of its own."
            )
        visit = self.visit(name)
        if self.may_skip:
            intent = self.intents.get(f"{self.address}/{visit}")
            recorded_after = intent.read().get("after") if intent else None
            if self._visits[name] > 1 or (recorded_after and self.question and recorded_after != self.question):
                raise DefinitionError(
                    f"A function that uses ctx.saved runs {name!r} more than once, so a replay that skips ahead "
                    "could not tell which is which. Put the loop's counter in the step's name."
                )
        return visit

    def position(self) -> list[dict[str, int]]:
        """How far this entry has come, for a later one to `skip_to`."""
        return [dict(self._visits), dict(self.file_changes[self.address])]

    def skip_to(self, position: list[dict[str, int]]) -> None:
        self._visits |= Counter(position[0])
        self.file_changes[self.address] |= Counter(position[1])

    async def load(self, journal: Journal) -> None:
        self.snapshot, records = await journal.load(self.key)
        for record in records:
            if record.kind != "run" and record.phase not in ("interrupt", "retracted"):
                self.note(record)
                is_retried = record.phase == "failed" and record.generation < self.generation
                self.may_diverge |= is_retried or record.phase == "stopped"

    def note(self, record: Record) -> None:
        # Reinserting keeps `latest` in the order in which steps ended.
        self.latest.pop(record.address, None)
        self.latest[record.address] = record
        if record.phase == "started":
            self.intents[record.address] = record

    def forget(self, address: str) -> None:
        self.latest.pop(address, None)
        self.intents.pop(address, None)

    async def track(self, work: Callable[[], Awaitable[T]], outlet: "Pipe | None" = None) -> T:
        """Run work that user code asked for, so that the step neither outruns it nor hides its pause."""
        if (met := met_pause.get()) in self.pauses:
            raise met
        if self._abandoned:
            raise asyncio.CancelledError
        finished = asyncio.get_running_loop().create_future()
        self._unfinished[finished] = asyncio.current_task(), outlet
        try:
            if self.upstream:
                await self.upstream()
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
class Frame:
    env: Environment
    scope: Scope
    address: str
    agent: str = ""
    state: Any = field(default=None, repr=False)
    callbacks: Registered = ()
    # By `output_key`, the outputs of the agents before this point, as plain data.
    outputs: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def is_root(self) -> bool:
        return "/" not in self.address

    def at(self, name: str) -> "Frame":
        """A deeper address in the same scope, for a part of an invocation that is not itself a step."""
        address = f"{self.address}/{name}"
        return Frame(self.env, self.scope, address, self.agent, self.state, self.callbacks, self.outputs)

    def enter(self, failures: int = 0) -> "Frame":
        """The frame inside the step at this address."""
        scope = Scope(self.address, failures)
        return Frame(self.env, scope, self.address, self.agent, self.state, self.callbacks, self.outputs)

    def record(self, kind: StepKind, phase: Phase, body: bytes) -> Record:
        scope = self.scope
        return Record(scope.key, scope.round, self.address, kind, phase, body, generation=scope.generation)

    def rebuild(self, codec: Coder[T], data: Any) -> T:
        """Load a stored value through today's types, with the migration hook as a second chance."""
        try:
            return codec.load(data)
        except ValidationError as error:
            problem = f"{error.title}: {explain(error)}"
        if self.env.journal and self.env.journal.migrate:
            stored = StoredValue(self.address, data, self.env.run.version, problem)
            try:
                return codec.load(self.env.journal.migrate(stored))
            except Exception as error:
                reason = explain(error) if isinstance(error, ValidationError) else repr(error)
                problem += f", and after migration: {reason}"
        raise self.misfit(f"a stored value no longer fits {problem}", ", or give the Runner a migrate= hook")

    def misfit(self, problem: str, other_mend: str = "") -> Halt:
        version = f" (version {self.env.run.version})" if self.env.run.version else ""
        message = f"At {self.address}, {problem}. Resume the run with the code that started it{version}{other_mend}."
        return Halt(Failure(Misfit.code, message, self.address))


current_frame: ContextVar[Frame | None] = ContextVar("greenroom_frame", default=None)

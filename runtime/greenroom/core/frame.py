"""Where execution stands: the engine's side of a Context."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError

from greenroom.core.callbacks.handlers import CallbackDispatcher, Registered
from greenroom.core.codec import Coder, explain
from greenroom.core.journal.protocol import Journal, RunIdentity
from greenroom.core.journal.recorder import Recorder, StoredValue
from greenroom.core.journal.records import Body, CallId, Record
from greenroom.core.resources import Resources
from greenroom.core.scope import Scope
from greenroom.core.signals import Halt
from greenroom.core.steps.identity import Program
from greenroom.core.streams import Pipe
from greenroom.schema.errors import Failure, Misfit
from greenroom.schema.events import StepKind

T = TypeVar("T")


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


@dataclass(frozen=True)
class Frame:
    """A place in a run, and what code there can see. It never changes: a deeper place gets a frame of its own."""

    env: Environment
    scope: Scope
    address: str
    # The round of the invocation around it, or 0 outside its nodes.
    round: int = 0
    agent: str = ""
    state: Any = field(default=None, repr=False)
    callbacks: Registered = ()
    # By `output_key`, the outputs of the agents before this point, as plain data.
    outputs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Whether a function above cannot restart, so that an operator's pause must wait for it.
    must_finish: bool = False

    @property
    def is_root(self) -> bool:
        return "/" not in self.address

    @property
    def latest(self) -> Record | None:
        """The last record of the step at this address."""
        return self.scope.records.latest.get(self.address)

    def at(self, name: str, round: int | None = None) -> "Frame":
        """A deeper address in the same scope."""
        return self._with(address=f"{self.address}/{name}", round=self.round if round is None else round)

    def enter(self, failures: int = 0, outlet: Pipe | None = None) -> "Frame":
        """The frame inside the step at this address."""
        return self._with(scope=Scope(self.address, failures, outlet), round=0)

    def seeing(self, state: Any, callbacks: Registered = ()) -> "Frame":
        """The same place, with this state and these further callbacks."""
        return self._with(state=state, callbacks=self.callbacks + callbacks)

    def _with(self, **changes: Any) -> "Frame":
        # Each step makes several frames, and `dataclasses.replace` would take a third of its time.
        frame = object.__new__(Frame)
        object.__setattr__(frame, "__dict__", self.__dict__ | changes)
        return frame

    async def run(self, work: "Work[T]") -> T:
        """Do work here. Calls that it makes without a Context, such as `invoke`, belong to this frame."""
        outer = current_frame.set(self)
        try:
            return await work(self)
        finally:
            current_frame.reset(outer)

    def record(self, kind: StepKind, body: Body) -> Record:
        scope = self.scope
        return Record(scope.key, self.round, self.address, kind, body.phase, body, generation=scope.generation)

    def identify(self, name: str, input: Mapping[str, Any], key: Any = None, function: Any = None) -> CallId:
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

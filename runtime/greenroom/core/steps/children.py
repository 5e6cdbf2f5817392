"""Child runs, as the step that spawns and directs them sees them."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, Protocol, TypeVar, TypeVarTuple, cast

from greenroom.core.addresses import child_id, digest
from greenroom.core.codec import PLAIN, Codec, pack, unpack
from greenroom.core.frame import Frame, Pending, Work, current_traceparent
from greenroom.core.journal.inbox import Signal
from greenroom.core.journal.protocol import ServiceMethod, unless_refused
from greenroom.core.journal.records import CALLEE, Asked, CallId, Wait
from greenroom.core.steps.calls import DurableCall
from greenroom.core.steps.interrupts import answer_to, raise_interrupt
from greenroom.core.steps.step import Step
from greenroom.core.steps.waits import new_signal, new_steering
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import DefinitionError, Failure, NeedsRunner
from greenroom.schema.events import RunStatus, StepKind
from greenroom.schema.messages import Message

Args = TypeVarTuple("Args")
T = TypeVar("T")
In = TypeVar("In")
Out = TypeVar("Out")
ENDED: tuple[RunStatus, ...] = ("completed", "failed", "cancelled")


class Spawnable(Protocol[In, Out]):
    """An agent or a graph, as `spawn` sees it."""

    name: str
    outline: str
    steerable: bool

    @property
    def kind(self) -> StepKind: ...

    @property
    def request_codec(self) -> Codec[In]: ...

    @property
    def reply_codec(self) -> Codec[Out]: ...

    @property
    def redactor(self) -> Redactor: ...

    def accept(self, input: Any) -> In: ...


@dataclass(slots=True)
class ChildState:
    """How a child stands. `place` is the address of the step that spawned it, from the top of its tree.

    `output` is packed.
    """

    tag: str
    name: str
    place: str
    status: RunStatus
    output: bytes
    error: Failure | None


class ChildService(Protocol):
    """A run's own children, which its coordinator keeps. Each is known by its tag, which is the same in a fork."""

    async def start(
        self, tag: str, address: str, path: str, kind: StepKind, steerable: bool, input: bytes, traceparent: str | None
    ) -> Failure | None:
        """Start the definition at `path`, unless the step at `address` has done so already."""

    async def states(self, tags: Sequence[str] | None) -> Sequence[ChildState] | Failure:
        """Of some children, or of all."""

    async def linger(self, tags: Sequence[str], retries: int) -> Sequence[ChildState] | Failure:
        """The same, after waiting a little for one to end.

        A child that has failed no more than `retries` times is tried again first.
        """

    async def conversation(self, tag: str) -> bytes | Failure:
        """A child agent's messages, packed."""

    async def send(self, tag: str, signal: Signal) -> Failure | None: ...

    async def cancel(self, tag: str, reason: str) -> Failure | None:
        """It returns once the child has ended."""


async def request(frame: Frame, method: ServiceMethod[*Args, T | Failure], *args: *Args) -> T:
    if not frame.env.journal.durable:
        raise NeedsRunner("A child is a run of its own, which needs a store. Run this with Runner(...).")
    return unless_refused(await frame.env.journal.request(method, *args))


async def start(frame: Frame, definition: Spawnable[In, Any], input: In) -> str:
    """Start the child of the step at `frame`, and return its tag."""
    env, path = frame.env, frame.env.journal.path_of(definition)
    if env.recorder.redactor.plus(definition.redactor.rules) != env.recorder.redactor:
        raise DefinitionError(f"{definition.name!r} redacts, and the rules of a tree are its root's. Move them there.")
    stored = pack(env.recorder.dump(definition.request_codec, input), limit=None)
    tag = digest(frame.address, size=6).hex()
    what = path, definition.kind, definition.steerable
    await request(frame, ChildService.start, tag, frame.address, *what, stored, current_traceparent())
    return tag


async def wait_for_any(frame: Frame, tags: Sequence[str], retries: int = 0) -> Sequence[ChildState]:
    """These children's states, once one has ended. The step pauses unless that comes soon."""
    states = await request(frame, ChildService.linger, tags, retries)
    if not any(each.status in ENDED for each in states):
        name = f"children:{digest(*tags, size=6).hex()}"
        # An answer only wakes the step, and the child may have been taken up again since.
        for number in count():
            wait = Asked(f"{name}/{number}", "question", wait=Wait(children=list(tags)))
            answer_to(frame, raise_interrupt(frame, wait))
    return states


async def steer(frame: Frame, tag: str, message: str | Message) -> None:
    signal = new_steering(message, frame.env.run.idempotency_key(frame.address), frame.env.recorder.redactor)
    await request(frame, ChildService.send, tag, signal)


class Caller(Protocol):
    """The Context that a handle belongs to."""

    @property
    def _here(self) -> Frame: ...

    def _wait(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T: ...


class Child(Generic[Out]):
    """A handle on a child run, which carries on whether or not anyone waits for it. Each call is recorded."""

    def __init__(self, caller: Caller, tag: str, codec: Codec[Out]) -> None:
        self._caller, self._tag, self._codec = caller, tag, codec
        self.id = child_id(caller._here.env.run.run_id, tag)

    def __repr__(self) -> str:
        return f"Child({self.id!r})"

    def result(self) -> Coroutine[Any, Any, Out]:
        """Wait for the child's output. If it fails or is cancelled, this raises its error."""

        async def work(frame: Frame) -> Out:
            (state,) = await wait_for_any(frame, [self._tag], frame.scope.generation)
            if state.error:
                raise state.error.exception()
            return frame.rebuild(self._codec, unpack(state.output))

        return self._step("result", self._codec, work)

    def status(self) -> Coroutine[Any, Any, RunStatus]:
        """How the child stands. A function that restarts is given the same as before."""

        async def work(frame: Frame) -> RunStatus:
            return (await request(frame, ChildService.states, [self._tag]))[0].status

        return self._step("status", cast(Codec[RunStatus], PLAIN), work)

    def send(self, name: str, value: Any = None, *, key: Any = None) -> Coroutine[Any, Any, None]:
        """Send a message for the child's `ctx.receive(name)`. `key` is as for `ctx.step`."""

        async def work(frame: Frame) -> None:
            env = frame.env
            signal = new_signal(name, value, env.run.idempotency_key(frame.address), env.recorder.redactor)
            await request(frame, ChildService.send, self._tag, signal)

        return self._step("send", PLAIN, work, {"name": name, "value": value}, key)

    def steer(self, message: str | Message, *, key: Any = None) -> Coroutine[Any, Any, None]:
        """Add a user message, which a child that is an Agent reads before its next model call."""
        return self._step("steer", PLAIN, partial(steer, tag=self._tag, message=message), {"message": message}, key)

    def cancel(self, reason: str = "") -> Coroutine[Any, Any, None]:
        """End the child for good, with its own children. One that has ended is left as it is."""

        async def work(frame: Frame) -> None:
            told = frame.env.recorder.redactor.text(reason) if reason else "The run was cancelled by its parent."
            await request(frame, ChildService.cancel, self._tag, told)

        return self._step("cancel", PLAIN, work)

    def result_sync(self) -> Out:
        """`result`, for a function that is not async. The other four have such forms too."""
        return self._caller._wait(self.result)

    def status_sync(self) -> RunStatus:
        return self._caller._wait(self.status)

    def send_sync(self, name: str, value: Any = None, *, key: Any = None) -> None:
        self._caller._wait(lambda: self.send(name, value, key=key))

    def steer_sync(self, message: str | Message, *, key: Any = None) -> None:
        self._caller._wait(lambda: self.steer(message, key=key))

    def cancel_sync(self, reason: str = "") -> None:
        self._caller._wait(lambda: self.cancel(reason))

    def _step(
        self, verb: str, codec: Any, work: Work[T], said: dict[str, Any] | None = None, key: Any = None
    ) -> Coroutine[Any, Any, T]:
        """Only a call that says something to the child could do harm if it were made twice."""
        here = self._caller._here
        identity = here.identify(f"{verb} {self._tag}", said or {}, key)
        perform = _recorded(here, identity, f"child:{verb}", codec, work, has_effects=said is not None)
        return Pending(verb, perform, here.scope.tracker.unawaited)


def spawn(caller: Caller, definition: Spawnable[In, Out], input: In, key: Any) -> Coroutine[Any, Any, Child[Out]]:
    if not hasattr(definition, "reply_codec"):
        fix = " Add .compile() to it." if hasattr(definition, "compile") else ""
        raise DefinitionError(f"spawn takes an agent or a compiled graph, not this {type(definition).__name__}.{fix}")
    here, input = caller._here, definition.accept(input)
    identity = here.identify(f"spawn {definition.name}", {"input": input, CALLEE: definition.outline}, key)
    perform = _recorded(here, identity, definition.name, PLAIN, partial(start, definition=definition, input=input))

    async def handle() -> Child[Out]:
        return Child(caller, await perform(), definition.reply_codec)

    return Pending("spawn", handle, here.scope.tracker.unawaited)


def _recorded(
    here: Frame, identity: CallId, label: str, codec: Any, work: Work[T], *, has_effects: bool = True
) -> Callable[[], Coroutine[Any, Any, T]]:
    """The work is safe to repeat, so it is a decision, which needs no commit before it."""
    # A function that has children was written to restart.
    here.scope.outcome.cannot_restart = False
    call = DurableCall(here, identity, label)
    step = Step(call.frame._replace(state=None), "decision", codec, work, intent=call.intent)
    return partial(call.perform, step, has_effects=has_effects)

"""What a tool, a node or a custom agent knows about its run, and can ask of it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from copy import deepcopy
from enum import Enum
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, Generic, TypedDict, Unpack, cast, get_origin, overload

from pydantic import BaseModel
from typing_extensions import TypeForm, TypeVar

from greenroom.core.addresses import digest, is_within, tag_of
from greenroom.core.codec import PLAIN, SHOWN, Codec, json_form, plain_data
from greenroom.core.codec.unions import require_distinct
from greenroom.core.frame import Frame, Pending, current_frame, met_pause
from greenroom.core.functions import Undefined, call_anywhere, hints_of, result_type
from greenroom.core.journal.inbox import Answer, Answered, InterruptRecord
from greenroom.core.journal.protocol import unless_refused
from greenroom.core.journal.records import Asked, Emitted
from greenroom.core.options import require_name, require_seconds
from greenroom.core.placement import Definition
from greenroom.core.signals import Paused
from greenroom.core.steps import children, waits
from greenroom.core.steps.calls import DurableCall
from greenroom.core.steps.children import Child, Spawnable
from greenroom.core.steps.interrupts import ask, expiry, load_answer
from greenroom.core.steps.step import Effect, Step, call_function
from greenroom.schema.errors import DefinitionError, Expired, NeedsRunner
from greenroom.workspace.files import Workspace

T = TypeVar("T")
In = TypeVar("In")
Deps = TypeVar("Deps", covariant=True, default=Any)
State = TypeVar("State", covariant=True, default=Any)
codec_for: Callable[[Any], Codec[Any]] = lru_cache(maxsize=1024)(Codec)


class AskOptions(TypedDict, total=False):
    key: str | None
    state: Any
    expires_in: float | None


class Context(Generic[Deps, State]):
    """A function's view of its run. Annotate a parameter with this class to receive it.

    `Context[Deps, State]` also types `deps` and `state`.
    """

    __slots__ = ("_loop", "frame")

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._loop = asyncio.get_running_loop()

    @property
    def run_id(self) -> str:
        return self.frame.env.run.run_id

    @property
    def parent_id(self) -> str | None:
        """The id of the run that spawned this one."""
        return self.frame.env.run.parent

    @property
    def session(self) -> str | None:
        return self.frame.env.run.session

    @property
    def tenant(self) -> str:
        return self.frame.env.run.tenant

    @property
    def sample(self) -> int:
        """Which of its row's samples this run is, from 0. Outside a job it is 0."""
        return self.frame.env.run.sample

    @property
    def values(self) -> Mapping[str, Any]:
        """What the caller gave as `values=`."""
        return MappingProxyType(self.frame.env.values)

    @property
    def outputs(self) -> Mapping[str, Any]:
        """By `output_key`, what earlier agents in the flow gave, as plain data."""
        return MappingProxyType(deepcopy(dict(self.frame.outputs)))

    @property
    def address(self) -> str:
        return self._here.address

    @property
    def idempotency_key(self) -> str:
        """Unique to this step of this run, and the same on every attempt at it."""
        return self.frame.env.run.idempotency_key(self.address)

    @property
    def state(self) -> State:
        """This node's private view of its graph's state."""
        if self.frame.state is None:
            raise DefinitionError(f"{self.address} has no state. Only the nodes of a Graph(..., state=Type) have one.")
        return cast(State, self.frame.state)

    @property
    def deps(self) -> Deps:
        """What the Runner's `deps` factory made in this actor."""
        if self.frame.env.program.deps is None:
            raise DefinitionError("This run has no deps. Give them as Runner(root, deps=factory) or invoke(deps=...).")
        return cast(Deps, self.frame.env.program.deps)

    @property
    def files(self) -> Workspace:
        """The text files that the whole tree shares: the session's, or else this run's."""
        return Workspace(lambda: self._here)

    @property
    def _here(self) -> Frame:
        """A step's function may use the Context around it. What it does still belongs to that step."""
        inner, own = current_frame.get() or self.frame, self.frame
        return inner if inner.env.journal is own.env.journal and is_within(inner.address, own.address) else own

    def emit(self, data: Any) -> None:
        """Send readers a `custom` event. A function that restarts does not send it twice."""
        here, env = self._here, self.frame.env
        place = here.at(here.scope.calls.count(here.address, "event"))
        if place.latest:
            return
        record = place.record("decision", Emitted(env.recorder.dump(SHOWN, data)))
        if self._on_loop():
            env.journal.append(record)
        else:
            self._loop.call_soon_threadsafe(env.journal.append, record)

    @overload
    def ask(self, info: Any, **options: Unpack[AskOptions]) -> Coroutine[Any, Any, str]: ...
    @overload
    def ask(self, info: Any, answer: TypeForm[T], **options: Unpack[AskOptions]) -> Coroutine[Any, Any, T]: ...
    def ask(
        self, info: Any, answer: Any = str, *, key: Any = None, state: Any = None, expires_in: float | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Pause the run until someone answers. On resume the function restarts, and this returns the answer.

        A question is known by its `info`, so an answer never reaches a different one. Give a `key` if
        `info` changes between restarts. `state` comes back from `saved`.
        """
        require_seconds("expires_in", expires_in)
        return self._tracked("ask", partial(self._ask, info, codec_for(answer), key, state, expires_in))

    async def _ask(self, info: Any, codec: Codec[T], key: str | None, state: Any, expires_in: float | None) -> T:
        frame, calls = self._here, self._here.scope.calls
        label = f"ask:{key or digest(json_form(plain_data(info)), size=8).hex()}"
        saved = (codec_for(type(state)) if isinstance(state, BaseModel | Enum) else PLAIN).dump(state)
        if calls.saved and calls.saved.asked.state == saved and calls.past_question < calls.saved.record.seq:
            # A loop that has skipped ahead is back at the question whose state it read, however alike the earlier ones.
            first = next(each.asked.key for each in _raised_at(frame) if each.asked.state == saved)
            calls.skip_to(label, first.rpartition("/")[0])
        name = calls.count(frame.address, label)

        def accept(answer: Answer, raised: InterruptRecord) -> T:
            calls.passed(raised)
            if not isinstance(answer, Answered):
                raise Expired("Nobody answered the question in time.")
            return load_answer(frame, codec, answer.value, same_schema=raised.asked.schema == codec.schema)

        question = Asked(f"{name}/0", "question", info, codec.schema, state=saved, expires_at=expiry(expires_in))
        return ask(frame, question, accept)

    def saved(self, kind: TypeForm[T]) -> T | None:
        """The `state` of this function's latest question, or None before it has asked one."""
        require_distinct(kind)
        here = self._here
        with_state = [each for each in _raised_at(here) if each.asked.state is not None]
        here.scope.calls.saved = with_state[-1] if with_state else None
        return here.rebuild(codec_for(kind), with_state[-1].asked.state) if with_state else None

    @overload
    def step(
        self, name: str, function: Callable[..., Awaitable[T]], *args: Any, key: Any = None, idempotent: bool = False
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, name: str, function: Callable[..., T], *args: Any, key: Any = None, idempotent: bool = False
    ) -> Coroutine[Any, Any, T]: ...
    def step(
        self, name: str, function: Callable[..., Any], *args: Any, key: Any = None, idempotent: bool = False
    ) -> Coroutine[Any, Any, Any]:
        """Run `function(*args)` once, whatever restarts around it. Inside it, the Context is that step's.

        A step is known by its name and its input: the plain data in `args`, in a partial, or in the variables that
        the function captures. A `key` stands in for the input. The result is rebuilt by the return annotation.
        """
        here, hints = self._here, hints_of(function)
        tracker = here.scope.tracker
        effect: Effect = "idempotent" if idempotent or _only_holds_steps(function) else "once"
        parameter, in_thread = context_parameter(hints), not self._on_loop()
        # A function that takes steps was written to restart.
        here.scope.outcome.cannot_restart = False

        async def work(frame: Frame) -> Any:
            # Beside a parallel step, the function itself may be editing the state.
            watched = frame.state is not None and (in_thread or asyncio.current_task() is tracker.own_task)
            state_changed = frame.state._watch() if watched and frame.env.journal.durable else None
            given = with_context(function, parameter, args, Context(frame))
            result = await call_function(frame, effect, partial(call_anywhere, given))
            if state_changed and state_changed():
                raise DefinitionError(
                    f"The step {name!r} changed ctx.state, which a restart would skip. "
                    "Return the value, and change the state after the step."
                )
            return result

        input = here.env.program.input_of(function, args) if key is None else {}
        call = DurableCall(here, here.identify(name, input, key, function))
        step = Step(call.frame, "step", codec_for(result_type(hints)), work, effect, call.intent)
        return Pending("step", partial(call.perform, step), tracker.unawaited)

    def sleep(self, when: waits.When, *, key: str | int | None = None) -> Coroutine[Any, Any, None]:
        """Wait for so many seconds, for a timedelta or until a datetime. Then the function restarts, as after `ask`."""
        return self._tracked("sleep", partial(waits.sleep, self._here, waits.time_of(when), key))

    def receive(
        self, name: str, kind: TypeForm[T], *, timeout: waits.When | None = None, key: str | int | None = None
    ) -> Coroutine[Any, Any, T]:
        """The next message of this name that fits the type. Raises Expired at the timeout. The function restarts."""
        require_name("A message's name", name)
        until = None if timeout is None else waits.time_of(timeout)
        return self._tracked("receive", partial(waits.receive, self._here, name, codec_for(kind), until, key))

    def send(
        self, run_id: str, name: str, value: Any = None, *, id: str | None = None, key: Any = None
    ) -> Coroutine[Any, Any, None]:
        """Send a message to a run of this tenant, once. It is a step, and `key` is as for `step`."""
        return self.step("send", _send, run_id, name, value, id, key=key, idempotent=True)

    def spawn(self, definition: Spawnable[In, T], input: In, *, key: Any = None) -> Coroutine[Any, Any, Child[T]]:
        """Start an agent or a graph as a child run, once, and return without waiting for it. `key` is as for `step`."""
        return children.spawn(self, definition, input, key)

    def child(self, id: str, output: TypeForm[T]) -> Child[T]:
        """A handle on a child that any step of this run has spawned, given the type of its output."""
        require_name("A child's id", id)
        return Child(self, tag_of(id), codec_for(output))

    def spawn_sync(self, definition: Spawnable[In, T], input: In, *, key: Any = None) -> Child[T]:
        """`spawn`, for a function that is not async."""
        return self._wait(lambda: self.spawn(definition, input, key=key))

    def sleep_sync(self, when: waits.When, **options: Any) -> None:
        """`sleep`, for a function that is not async."""
        self._wait(lambda: self.sleep(when, **options))

    def receive_sync(self, name: str, kind: TypeForm[T], **options: Any) -> T:
        """`receive`, for a function that is not async."""
        return self._wait(lambda: self.receive(name, kind, **options))

    def send_sync(self, run_id: str, name: str, value: Any = None, **options: Any) -> None:
        """`send`, for a function that is not async."""
        self._wait(lambda: self.send(run_id, name, value, **options))

    def ask_sync(self, info: Any, answer: TypeForm[T] = str, **options: Any) -> T:  # type: ignore[assignment]
        """`ask`, for a function that is not async."""
        return self._wait(lambda: self.ask(info, answer, **options))

    def step_sync(
        self, name: str, function: Callable[..., T], *args: Any, key: Any = None, idempotent: bool = False
    ) -> T:
        """`step`, for a function that is not async."""
        return self._wait(lambda: self.step(name, function, *args, key=key, idempotent=idempotent))

    def _tracked(self, method: str, work: Callable[[], Awaitable[T]]) -> Pending[T]:
        tracker = self._here.scope.tracker
        return Pending(method, partial(tracker.track, work), tracker.unawaited)

    def _wait(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._on_loop():
            raise RuntimeError("In an async function, use `await ctx.ask(...)` and `await ctx.step(...)`.")
        try:
            return asyncio.run_coroutine_threadsafe(work(), self._loop).result()
        except Paused as pause:
            met_pause.set(pause)
            raise

    def _on_loop(self) -> bool:
        return asyncio._get_running_loop() is self._loop


async def _send(ctx: Context, run_id: str, name: str, value: Any, id: str | None) -> None:
    env = ctx.frame.env
    if not env.journal.durable:
        raise NeedsRunner("ctx.send needs a store with runs in it. Run this with Runner(...).")
    require_name("run_id", run_id)
    signal = waits.new_signal(name, value, ctx.idempotency_key if id is None else id, env.recorder.redactor)
    unless_refused(await env.journal.request(waits.SignalService.send, run_id, signal))


def _raised_at(frame: Frame) -> list[InterruptRecord]:
    return [each for each in frame.env.journal.interrupts.within(frame.address) if each.record.address == frame.address]


def _only_holds_steps(function: Callable[..., Any]) -> bool:
    """Whether it is an agent's or a graph's own `invoke`, with no code of the user's around it."""
    method = getattr(function, "func", function)
    return isinstance(getattr(method, "__self__", None), Definition) and method.__name__ == "invoke"


def context_parameter(hints: Mapping[str, Any]) -> str | None:
    contexts = (name for name, hint in hints.items() if _is_context(get_origin(hint) or hint))
    return next((name for name in contexts if name != "return"), None)


def _is_context(kind: object) -> bool:
    """Linters move the import under TYPE_CHECKING, which leaves only the name."""
    return kind is Context or (isinstance(kind, Undefined) and kind.__name__ == "Context")


def with_context(
    function: Callable[..., T], parameter: str | None, args: Sequence[Any], ctx: Context
) -> Callable[[], T]:
    """A call of the function with these arguments, and with the Context wherever among them it is taken."""
    if parameter is None:
        return partial(function, *args)
    if args and (position := list(inspect.signature(function).parameters).index(parameter)) < len(args):
        return partial(function, *args[:position], ctx, *args[position:])
    return partial(function, *args, **{parameter: ctx})

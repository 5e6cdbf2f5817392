"""What a tool, a node or a custom agent knows about its run, and can ask of it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from copy import deepcopy
from enum import Enum
from functools import lru_cache, partial
from itertools import count
from types import MappingProxyType
from typing import Any, Generic, cast, get_args, get_origin, get_type_hints, overload

from pydantic import BaseModel, ValidationError
from typing_extensions import TypeForm, TypeVar

from greenroom.core.addresses import digest, is_within
from greenroom.core.codec import PLAIN, Codec, explain, json_form, pack
from greenroom.core.frame import Frame, current_frame, met_pause
from greenroom.core.options import require_seconds
from greenroom.core.signals import Paused
from greenroom.core.steps.interrupts import answer_to, passed_over, raise_interrupt, require_same_question
from greenroom.core.steps.pending import Pending
from greenroom.core.steps.step import Step, idempotency_key
from greenroom.core.threads import call_anywhere
from greenroom.core.unions import require_distinct
from greenroom.schema.errors import DefinitionError, Expired
from greenroom.workspace.client import Workspace

T = TypeVar("T")
Deps = TypeVar("Deps", covariant=True, default=Any)
State = TypeVar("State", covariant=True, default=Any)
codec_for: Callable[[Any], Codec[Any]] = lru_cache(maxsize=1024)(Codec)


class Context(Generic[Deps, State]):
    """Annotate a parameter with this class to receive it. `Context[Deps, State]` also types `deps` and `state`."""

    __slots__ = ("_loop", "_task", "frame")

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task(self._loop)

    @property
    def run_id(self) -> str:
        return self.frame.env.run.run_id

    @property
    def session(self) -> str | None:
        return self.frame.env.run.session

    @property
    def tenant(self) -> str:
        return self.frame.env.run.tenant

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
        return idempotency_key(self._here)

    @property
    def state(self) -> State:
        """This node's private view of its graph's state."""
        if self.frame.state is None:
            raise DefinitionError(f"{self.address} has no state. Only the nodes of a Graph(..., state=Type) have one.")
        return cast(State, self.frame.state)

    @property
    def deps(self) -> Deps:
        """What the Runner's `deps` factory made in this actor."""
        if self.frame.env.deps is None:
            raise DefinitionError("This run has no deps. Give them as Runner(root, deps=factory) or invoke(deps=...).")
        return cast(Deps, self.frame.env.deps)

    @property
    def files(self) -> Workspace:
        """The text files that the whole tree shares: the session's, or else this run's."""
        return Workspace(lambda: self._here)

    @property
    def _here(self) -> Frame:
        """A step's function may use the Context around it. What it does still belongs to that step."""
        inner = current_frame.get()
        is_inside = inner and inner.env is self.frame.env and is_within(inner.address, self.frame.address)
        return inner if inner and is_inside else self.frame

    def emit(self, data: Any) -> None:
        """Send readers a `custom` event. A function that restarts does not send it twice."""
        if journal := self.frame.env.journal:
            place = self._here.at(self._here.scope.visit("event"))
            if place.address in place.scope.latest:
                return
            record = place.record("decision", "event", pack({"value": self.frame.env.redactor.data(PLAIN.dump(data))}))
            if self._on_loop():
                journal.append(record)
            else:
                self._loop.call_soon_threadsafe(journal.append, record)

    @overload
    def ask(
        self, info: Any, *, key: str | None = None, state: Any = None, expires_in: float | None = None
    ) -> Coroutine[Any, Any, str]: ...
    @overload
    def ask(
        self,
        info: Any,
        answer: TypeForm[T],
        *,
        key: str | None = None,
        state: Any = None,
        expires_in: float | None = None,
    ) -> Coroutine[Any, Any, T]: ...
    def ask(
        self,
        info: Any,
        answer: Any = str,
        *,
        key: str | None = None,
        state: Any = None,
        expires_in: float | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Pause the run until someone answers. On resume the function restarts, and this returns the answer.

        A question is known by its `info`, so an answer never reaches a different one. Give a `key` if
        `info` changes between restarts. `state` comes back from `saved`.
        """
        require_seconds("expires_in", expires_in)
        scope, work = self._here.scope, partial(self._ask, info, codec_for(answer), key, state, expires_in)
        return Pending("ask", partial(scope.track, work), scope.unawaited)

    async def _ask(self, info: Any, codec: Codec[T], key: str | None, state: Any, expires_in: float | None) -> T:
        state_codec = codec_for(type(state)) if isinstance(state, BaseModel | Enum) else PLAIN
        shown, saved = PLAIN.dump(info), state_codec.dump(state)
        frame = self._here
        question = frame.scope.visit(f"ask:{key or digest(json_form(shown), size=8).hex()}")
        asking = shown
        for round_number in count():
            raised = raise_interrupt(
                frame,
                f"{question}/{round_number}",
                "question",
                asking,
                codec.schema,
                state=saved,
                expires_in=expires_in,
            )
            answer = answer_to(frame, raised)
            frame.scope.question = question
            frame.scope.answered[question] = raised.record
            if answer["kind"] == "expired":
                raise Expired("Nobody answered the question in time.")
            try:
                return codec.load(answer["value"])
            except ValidationError as error:
                if raised.record.read()["schema"] != codec.schema:
                    return frame.rebuild(codec, answer["value"])
                # Only the type's own validators could refuse it, and they run only here.
                asking = {"question": shown, "refused": explain(error)}
        raise AssertionError("unreachable")

    def saved(self, kind: TypeForm[T]) -> T | None:
        """The `state` of this function's latest question, or None before it has asked one."""
        require_distinct(kind)
        self._here.scope.may_skip = True
        interrupts = self.frame.env.journal.interrupts.values() if self.frame.env.journal else ()
        states = [each.record.read()["state"] for each in interrupts if each.record.address == self._here.address]
        states = [state for state in states if state is not None]
        return self.frame.rebuild(codec_for(kind), states[-1]) if states else None

    @overload
    def step(
        self, name: str, function: Callable[..., Awaitable[T]], *, idempotent: bool = False
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(self, name: str, function: Callable[..., T], *, idempotent: bool = False) -> Coroutine[Any, Any, T]: ...
    def step(self, name: str, function: Callable[..., Any], *, idempotent: bool = False) -> Coroutine[Any, Any, Any]:
        """Run `function` once, whatever restarts around it. Inside it, the Context is that step's.

        The result is rebuilt by the function's return annotation. Without one, as for a lambda, it is plain data.
        Steps of one name are told apart by the order of these calls, so parallel branches need their own
        names, and so do the rounds of a loop that skips ahead with `saved`.
        """
        hints = hints_of(function)
        parameter, in_thread = context_parameter(hints), not self._on_loop()

        def is_in_line() -> bool:
            return in_thread or asyncio.current_task() is self._task

        async def work(frame: Frame) -> Any:
            # Beside a parallel step, the function itself may be editing the state.
            watched = frame.state is not None and frame.env.journal and is_in_line()
            state_changed = frame.state._watch() if watched else None
            result = await call_anywhere(function, **({parameter: Context(frame)} if parameter else {}))
            frame.scope.returned = True
            if state_changed and state_changed():
                raise DefinitionError(
                    f"The step {name!r} changed ctx.state, which a restart would skip. "
                    "Return the value, and change the state after the step."
                )
            return result

        place = self._here.at(self._here.scope.visit_alone(name))
        step = Step(place, "step", codec_for(result_type(hints)), work, "idempotent" if idempotent else "once")
        step.about = {"after": place.scope.question} if place.scope.question else None
        # Parallel branches reach their steps in no fixed order, so only the function's own line is checked.
        if is_in_line():
            require_same_question(place)
            if passed := passed_over(place):
                step.doubt({"may_be_renamed": passed})
        return Pending("step", partial(place.scope.track, step.perform), place.scope.unawaited)

    def ask_sync(self, info: Any, answer: TypeForm[T] = str, **options: Any) -> T:  # type: ignore[assignment]
        """`ask`, for a function that is not async."""
        return self._wait(lambda: self.ask(info, answer, **options))

    def step_sync(self, name: str, function: Callable[..., T], *, idempotent: bool = False) -> T:
        """`step`, for a function that is not async."""
        return self._wait(lambda: self.step(name, function, idempotent=idempotent))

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


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The resolved annotations of a function, a partial or a callable object."""
    if isinstance(function, partial):
        unbound = inspect.signature(function).parameters.keys() - function.keywords.keys() | {"return"}
        return {name: hint for name, hint in hints_of(function.func).items() if name in unbound}
    target = function if inspect.isroutine(function) else type(function).__call__
    return get_type_hints(target, include_extras=True)


def result_type(hints: Mapping[str, Any]) -> Any:
    """What a function gives once it has been awaited."""
    hint = hints.get("return", Any)
    return get_args(hint)[-1] if get_origin(hint) in (Awaitable, Coroutine) else hint


def context_parameter(hints: Mapping[str, Any]) -> str | None:
    contexts = (name for name, hint in hints.items() if (get_origin(hint) or hint) is Context)
    return next((name for name in contexts if name != "return"), None)

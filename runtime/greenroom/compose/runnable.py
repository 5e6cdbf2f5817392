"""Anything that can be run: by itself, inside another, as a tool, or by a Runner."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar
from uuid import uuid4

from greenroom.components.tools.base import Tool
from greenroom.core.addresses import segment
from greenroom.core.codec import Codec, pack
from greenroom.core.frame import Environment, Frame, Scope, current_frame
from greenroom.core.journal import RunIdentity
from greenroom.core.placement import Call, Definition, Placement
from greenroom.core.signals import Halt
from greenroom.core.steps import Step
from greenroom.schema.events import StepKind

In = TypeVar("In")
Out = TypeVar("Out")


class Runnable(Definition, ABC, Generic[In, Out]):
    kind: ClassVar[StepKind]
    request_codec: Codec[In]
    reply_codec: Codec[Out]

    def __init__(self, name: str, description: str = "", replicas: int | None = None) -> None:
        self.name, self.description, self.uid = name, description, uuid4().hex
        self.placement = Placement("agent", name, self.uid, replicas)

    @abstractmethod
    async def serve(self, request: In, frame: Frame) -> Out:
        """One whole invocation, inside a step of its own."""

    @abstractmethod
    def as_tool(self) -> Tool: ...

    def placements(self) -> Iterable[Placement]:
        return [self.placement]

    def step(self, frame: Frame, request: In) -> Step[Out]:
        """An invocation at `frame.address`, on this definition's own actor if it has one."""

        def call() -> Call:
            return Call(self.uid, self.placement, pack(self.request_codec.dump(request), limit=None))

        journal = frame.env.journal
        remote = journal is not None and journal.knows(self.uid)
        return Step(frame, self.kind, self.reply_codec, partial(self.serve, request), call=call if remote else None)

    def invoke(
        self, input: In, *, values: Mapping[str, Any] | None = None, deps: Any = None
    ) -> Coroutine[Any, Any, Out]:
        """Run to the end, here and with no store. Inside a run, this is a durable step of that run."""
        if outer := current_frame.get():
            # The address is taken by the caller, and not by whichever task comes to await this.
            return outer.scope.track(self.step(outer.at(outer.scope.visit_alone(self.name)), input).perform)
        return self._invoke_unrecorded(input, values, deps)

    async def _invoke_unrecorded(self, input: In, values: Mapping[str, Any] | None, deps: Any) -> Out:
        run_id = uuid4().hex
        frame = Frame(
            Environment(RunIdentity(run_id, run_id), dict(values or {}), deps=deps),
            Scope(""),
            segment(self.name),
        )
        try:
            return await self.step(frame, input).perform()
        except Halt as halt:
            raise halt.failure.exception() from None

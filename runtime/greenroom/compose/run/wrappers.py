"""Runnables that a node's options put around its component."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from greenroom.compose.run.retries import RetryOptions
from greenroom.compose.run.state import GraphState
from greenroom.compose.runnable import Runnable
from greenroom.core.codec import Codec
from greenroom.core.frame import Frame
from greenroom.core.functions import call_here, hints_of, result_type
from greenroom.core.journal.records import Started
from greenroom.core.placement import Definition
from greenroom.core.steps.parallel import together
from greenroom.core.steps.step import Step

Handler = Callable[[Any, Any], Any]


class _Wrapper(Runnable[Any, Any]):
    """A node that runs another as a step inside it."""

    kind = "node"
    lends_state = True

    def __init__(self, inner: Runnable[Any, Any], tries: RetryOptions) -> None:
        super().__init__(inner.name)
        self.inner, self._tries = inner, tries

    def parts(self) -> Iterable[Definition]:
        return [self.inner]

    async def _run_inner(self, request: Any, frame: Frame, state: GraphState, name: str) -> Any:
        """Its edits to the state wait under `name`, to be committed."""
        step = state.lend(self.inner.step(frame.at(name), request, Started()), self.inner)
        output, done = await self._tries.run(step)
        state.stage(name, done.state, step.frame)
        return output


class Handled(_Wrapper):
    """`pre(input, state)` and `post(output, state)` around a component. Their edits commit with the node."""

    def __init__(
        self, inner: Runnable[Any, Any], pre: Handler | None, post: Handler | None, tries: RetryOptions
    ) -> None:
        super().__init__(inner, tries)
        self._pre, self._post = pre, post
        self.request_codec = Codec(next(iter(_parameter_hints(pre)), Any)) if pre else inner.request_codec
        self.reply_codec = Codec(result_type(hints_of(post))) if post else inner.reply_codec
        if self.reply_codec.annotation is Any:
            self.reply_codec = inner.reply_codec

    async def serve(self, request: Any, frame: Frame) -> Any:
        if self._pre:
            rewritten = await call_here(self._pre, frame.env.recorder.private(request), frame.state)

            async def pin(_: Frame) -> Any:
                return rewritten

            # Once the component has begun, its input must not change, whatever the state is by then.
            request = await Step(frame.at("pre"), "decision", self.inner.request_codec, pin).perform()
        state = GraphState.within(None, frame)
        output = await self._run_inner(request, frame, state, "run")
        state.commit("run")
        return await call_here(self._post, output, frame.state) if self._post else output


def _parameter_hints(function: Handler) -> list[Any]:
    hints = hints_of(function)
    return [hints.get(name, Any) for name in inspect.signature(function).parameters]


class Each(_Wrapper):
    """A node that runs its component on every item of a list, each as a step of its own."""

    def __init__(self, inner: Runnable[Any, Any], max_parallel: int, tries: RetryOptions) -> None:
        super().__init__(inner, tries)
        self._max_parallel = max_parallel
        takes, gives = inner.request_codec.annotation, inner.reply_codec.annotation
        self.request_codec, self.reply_codec = Codec(list[takes]), Codec(list[gives])  # type: ignore[valid-type]

    async def serve(self, request: Sequence[Any], frame: Frame) -> list[Any]:
        slots, state = asyncio.Semaphore(self._max_parallel), GraphState.within(None, frame)
        names = [f"item#{number}" for number in range(1, len(request) + 1)]

        async def run(name: str, item: Any) -> Any:
            async with slots:
                return await self._run_inner(item, frame, state, name)

        outputs = await together(frame, [partial(run, *each) for each in zip(names, request, strict=True)])
        for name in names:
            state.commit(name)
        return outputs

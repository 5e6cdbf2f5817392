"""One execution of a step, as its callbacks see it."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from copy import deepcopy
from functools import partial
from typing import Any

from greenroom.core.callbacks.handlers import Callback, RunInfo, StepInfo, StreamCopy, call_handler
from greenroom.core.frame import Frame
from greenroom.core.signals import Halt, Paused
from greenroom.core.streams import Pipe
from greenroom.schema.errors import Failure


class StepCallbacks:
    """The calls to handlers about one attempt. Enter it around the work, and set `output` before leaving."""

    output: Any = None

    def __init__(self, frame: Frame, describe: Callable[[], StepInfo]) -> None:
        self._frame, self._describe, self._dispatcher = frame, describe, frame.env.dispatcher
        self._outlet = frame.scope.streams.outlet
        self._started: dict[int, Any] = {}
        self._ended = asyncio.Event()

    def __enter__(self) -> None:
        frame, run, step = self._frame, self._frame.env.run, self._describe()
        self._info = RunInfo(step.name, step.type, step.kind, frame.address, run.run_id, run.tenant)
        distinct = {id(handler): handler for each in frame.callbacks for handler in each.handlers}
        self._handlers = [each for each in distinct.values() if self._dispatcher.has_room(each)]
        streamed = isinstance(step.input, Pipe)
        for handler in self._wanting("on_start"):
            self._post(handler, self._start, None if streamed else _copy(step.input))
        if streamed:
            self.share("on_stream_in", step.input)
        # A graph that is given an outlet does extra work to fill it, and watching must change nothing.
        if self._wanting("on_stream_out") and (self._outlet or step.kind in ("model", "node")):
            frame.scope.streams.outlet = _Tee(self, self._outlet, self._ended)

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        self._ended.set()
        self._frame.scope.streams.outlet = self._outlet
        if error is None:
            self._tell("on_end", self.output)
        elif isinstance(error, Paused):
            unannounced = self._frame.env.journal.unannounced
            if new := tuple(each for each in error.composite.interrupts if each.id in unannounced):
                unannounced.difference_update(each.id for each in new)
                self._tell("on_pause", new)
            self._tell("on_suspend")
        elif isinstance(error, asyncio.CancelledError):
            self._tell("on_error", Failure.cancelled("The step was cancelled."))
        else:
            failure = error.failure if isinstance(error, Halt) else Failure.of(error, self._frame.address)
            self._tell("on_error", self._frame.env.recorder.redactor.failure(failure))

    def _tell(self, moment: str, *payload: Any) -> None:
        for handler in self._wanting(moment):
            self._post(handler, self._close, moment, *map(_copy, payload))

    def share(self, moment: str, pipe: Pipe) -> None:
        for handler in self._wanting(moment):
            self._post(handler, self._open_stream, moment, pipe)

    def _wanting(self, moment: str) -> list[Callback]:
        default = getattr(Callback, moment)
        return [each for each in self._handlers if getattr(getattr(each, moment), "__func__", None) is not default]

    def _post(self, handler: Callback, deliver: Callable[..., Any], *args: Any) -> None:
        self._dispatcher.post(handler, self._info.tenant, self._info.run_id, partial(deliver, handler, *args))

    async def _start(self, handler: Callback, input: Any) -> None:
        self._started[id(handler)] = await call_handler(handler, "on_start", handler.timeout, self._info, input)

    async def _close(self, handler: Callback, moment: str, *payload: Any) -> None:
        await call_handler(handler, moment, handler.timeout, self._info, *payload, self._started.get(id(handler)))

    async def _open_stream(self, handler: Callback, moment: str, pipe: Pipe) -> None:
        """A stream is read in a task of its own, since the handler's later calls must not wait for its end."""

        async def read() -> None:
            async with aclosing(StreamCopy(pipe.overhear(_copy))) as chunks:
                await call_handler(handler, moment, None, self._info, chunks)

        async def limit() -> None:
            await self._ended.wait()
            await asyncio.wait([reading], timeout=handler.timeout)
            reading.cancel()

        reading = self._dispatcher.spawn(read())
        self._dispatcher.spawn(limit())


class _Tee(Pipe):
    """An outlet that also keeps the chunks for handlers. After a restart, they get a new stream."""

    def __init__(self, watch: StepCallbacks, onward: Pipe | None, ended: asyncio.Event) -> None:
        self._watch, self._onward, self._ended = watch, onward, ended
        self._kept: Pipe | None = None

    async def send(self, chunk: Any) -> None:
        if self._kept is None:
            self._kept = Pipe(lambda _: self._ended.wait())
            self._watch.share("on_stream_out", self._kept)
        self._kept.push(_copy(chunk))
        if self._onward:
            await self._onward.send(chunk)

    def void(self) -> None:
        for pipe in self._kept, self._onward:
            if pipe:
                pipe.void()
        self._kept = None


def _copy(value: Any) -> Any:
    try:
        return deepcopy(value)
    except Exception:
        # Without a Runner, a graph may pass a client or a lock along.
        return value

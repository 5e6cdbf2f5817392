"""Running the tool calls of one assistant message."""

import asyncio
import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

from greenroom.components.mcp.target import MCPUnavailable
from greenroom.components.models.openai.hosted_calls import HostedCall
from greenroom.components.models.openai.responses_items import is_approval_request
from greenroom.components.tools.base import Tool, ToolError, ToolHooks, ToolUse, as_content, overriding
from greenroom.components.tools.toolset import ToolLike, Toolset, index_tools, split_tools
from greenroom.compose.tools.approval import admit
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import TOOL_RESULT, Codec, Coder, OwnCodec, pack
from greenroom.core.frame import Frame
from greenroom.core.functions import call_anywhere
from greenroom.core.journal.records import Done, Record, Spending, Started, ToolRequest
from greenroom.core.options import require_whole
from greenroom.core.placement import Call, Definition, Placement
from greenroom.core.steps.parallel import together
from greenroom.core.steps.step import Recovery, Remote, Step, call_function, error_result, run_inside
from greenroom.schema.errors import DefinitionError, Failure
from greenroom.schema.messages import Message, Text, ToolCall, ToolResult, ToolSpec
from greenroom.schema.usage import Usage

logger = logging.getLogger("greenroom")
_ONE_CALL = Usage(tool_calls=1).counts()
_HOOKS = ToolHooks.before_tool, ToolHooks.wrap_tool, ToolHooks.after_tool
_Listed = Tool | str | MCPUnavailable
_Given = tuple[Mapping[str, Tool], Mapping[str, Toolset]]
ToolSource = Sequence[ToolLike] | Callable[[Context], Sequence[ToolLike] | Awaitable[Sequence[ToolLike]]]
_REQUEST: Codec[ToolRequest] = OwnCodec(ToolRequest)


@dataclass(frozen=True, kw_only=True)
class _LostCall(Recovery):
    """The recovery of a tool call. Any value will do as its result, which the hooks then see like any other."""

    request: ToolRequest
    review: Callable[[ToolResult, Frame], Awaitable[ToolResult]] | None

    def schema(self, codec: Coder[Any]) -> dict[str, Any]:
        return {}

    def value(self, frame: Frame, codec: Coder[Any], result: Any, same_schema: bool) -> ToolResult:
        return ToolResult(self.request.call_id, self.request.name, as_content(result))

    async def reviewed(self, frame: Frame, ruling: Record) -> Record:
        """The hooks run among the call's own records, and so skip the steps that they took in the lost attempt."""
        done, recorder = ruling.read(Done), frame.env.recorder
        result = recorder.load(TOOL_RESULT, done.value)

        async def work(review: Callable[[ToolResult, Frame], Awaitable[ToolResult]], inside: Frame) -> ToolResult:
            try:
                return await review(result, inside)
            except Exception as error:
                # The model must still learn that an outcome is unknown.
                return result if result.is_error else error_result(self.request, recorder.failure(error), True)

        if self.review:
            await (inside := frame.enter(ruling.failures)).scope.load(frame.env.journal)
            result = await run_inside(inside, partial(work, self.review))
        return replace(ruling, payload=replace(done, value=recorder.dump(TOOL_RESULT, _marked(self.request, result))))


class ToolsNode(Definition):
    """A set of tools, and the actor that runs a model's calls to them.

    It runs up to `max_parallel` calls at once; with 1, in order. `tools` may be a function of the Context.
    """

    request_codec = _REQUEST
    reply_codec = TOOL_RESULT

    def __init__(
        self, tools: ToolSource, *, name: str = "tools", max_parallel: int = 32, replicas: int | None = None
    ) -> None:
        if isinstance(tools, Tool | Toolset):
            raise DefinitionError(f"{name!r} needs a list of tools: write tools=[{tools.name}].")
        if callable(tools) and not _takes_context(tools):
            raise DefinitionError(f"{name!r} needs a list of tools, or a function of the Context that gives one.")
        require_whole(f"max_parallel of {name!r}", max_parallel, 1)
        self.name, self.max_parallel, self.uid = name, max_parallel, uuid4().hex
        self.placement = Placement.of("tools", name, self.uid, replicas)
        self.source = tools if callable(tools) else None
        self.fixed, self.toolsets = split_tools(() if callable(tools) else tools, name)
        self._discovery = ToolDiscovery(self.placement, self._given)
        self._hooks: tuple[ToolHooks, ...] = ()

    def extended(self, tools: Sequence[ToolLike], hooks: Sequence[ToolHooks]) -> "ToolsNode":
        """Another node, with more tools, and with hooks around every call."""
        every = [*self.fixed.values(), *self.toolsets.values(), *tools]
        node = ToolsNode(every, name=self.name, max_parallel=self.max_parallel, replicas=self.placement.replicas)
        # Most middleware has no hook for tools, and then costs a call nothing.
        active = [each for each in hooks if any(overriding([each], hook) for hook in _HOOKS)]
        node.source, node._hooks = self.source, (*active, *self._hooks)
        return node

    def parts(self) -> Iterable[Definition]:
        return [self._discovery, *self.fixed.values(), *self.toolsets.values()]

    def placements(self) -> Iterable[Placement]:
        used = [self.placement] if self.source else []
        used += [toolset.placement(self.placement) for toolset in self.toolsets.values()]
        return used + [each for tool in self.fixed.values() if (each := tool.placement(self.placement))]

    async def resolve(self, frame: Frame) -> tuple[Mapping[str, Tool], list[str]]:
        """The tools, and what their toolsets have to tell the model. An unavailable toolset fails only itself."""
        tools, toolsets = await self._given(frame)
        if not toolsets:
            return tools, []
        listed = await self._discovery.tools(frame, toolsets)
        every = index_tools([*tools.values(), *(each for each in listed if isinstance(each, Tool))], self.name)
        notes = [each for each in listed if isinstance(each, str)]
        for failure in (each for each in listed if isinstance(each, MCPUnavailable)):
            if not every:
                raise failure
            logger.warning("%r goes on without some tools. %s", self.name, failure)
            notes.append(f"Some of your tools are unavailable. If the task needs them, say so. {failure}")
        return every, notes

    async def _given(self, frame: Frame) -> _Given:
        if self.source is None:
            return self.fixed, self.toolsets
        chosen = await call_anywhere(self.source, Context(frame))
        return split_tools([*chosen, *self.fixed.values(), *self.toolsets.values()], self.name)

    async def answer(self, frame: Frame, message: Message, tools: Mapping[str, Tool]) -> Message:
        """Give each call exactly one result. No call waits for another's failure or pause."""
        slots = asyncio.Semaphore(self.max_parallel)

        async def run(position: int, call: ToolCall) -> ToolResult:
            place = frame.at(segment(call.name[:64], position))
            known = {call.name: HostedCall(call)} if call.provider and is_approval_request(call) else tools
            async with slots:
                request = await admit(place, call, position, known, self._hooks, message.finish_reason == "length")
                return await self._step(place, request, known.get(call.name)).perform()

        calls = [partial(run, position, call) for position, call in enumerate(message.tool_calls, 1)]
        return Message.tool(*await together(frame, calls))

    def _step(self, frame: Frame, request: ToolRequest, tool: Tool | None) -> Step[ToolResult]:
        work, describe = partial(self._run, request, tool), partial(self.describe, request)
        step = partial(Step, frame, "tool", TOOL_RESULT, work, intent=Started(tool=request), describe=describe)
        if tool is None or request.refusal:
            return step()
        journal, wanted, remote = frame.env.journal, tool.placement(self.placement), None
        if wanted and (workers := journal.workers_for(self.uid)):
            placement = wanted if journal.workers_for(wanted.uid) else self.placement
            sent = replace(request, origin=tool.origin) if tool.origin else request
            remote = Remote(workers, lambda: Call(self.uid, placement, pack(_REQUEST.dump(sent)), tool.options.timeout))
        usage = Spending(frame.agent, _ONE_CALL) if wanted or tool.always_counted else None
        recovery = _LostCall(request=request, review=partial(self._review, request) if self._hooks else None)
        return step(effect=tool.effect, remote=remote, usage=usage, recovery=recovery)

    def describe(self, request: ToolRequest) -> StepInfo:
        tool = self.fixed.get(request.name)
        return StepInfo(request.name, type(tool).__name__ if tool else "Tool", "tool", request.arguments)

    async def serve(self, request: ToolRequest, frame: Frame) -> ToolResult:
        tools, toolsets = await self._given(frame)
        if request.origin is None:
            return await self._run(request, tools.get(request.name), frame)
        # The tool that another actor made from a listing.
        name, spec = request.origin
        return await self._run(request, toolsets[name].tool(spec) if name in toolsets else None, frame)

    async def _run(self, request: ToolRequest, tool: Tool | None, frame: Frame) -> ToolResult:
        call = partial(_run, request, tool, frame)
        if not (self._hooks and tool and tool.effect != "none"):
            return await self._around(call, request, frame)
        calls = HookedCalls(call, frame)
        try:
            return await self._around(calls.make, request, frame)
        finally:
            calls.keep_if_paused()

    async def _around(
        self, call_next: Callable[[], Awaitable[ToolResult]], request: ToolRequest, frame: Frame
    ) -> ToolResult:
        for hooks in () if request.refusal else reversed(overriding(self._hooks, ToolHooks.wrap_tool)):
            # A copy, so that no wrapper can change what was approved.
            use = ToolUse(request.call_id, request.name, deepcopy(request.arguments), request.standing)
            call_next = partial(hooks.wrap_tool, use, call_next, Context(frame))
        try:
            result = _own(request, await call_next(), "wrap_tool")
        except Exception as error:
            failed = error_result(request, Failure.of(error), frame.scope.outcome.returned)
            # Unless a hook replaces it, the error keeps its traceback.
            if (result := await self._review(request, failed, frame)) is failed:
                raise
            return result
        return _marked(request, await self._review(request, result, frame))

    async def _review(self, request: ToolRequest, result: ToolResult, frame: Frame) -> ToolResult:
        for hooks in overriding(self._hooks, ToolHooks.after_tool):
            use = ToolUse(request.call_id, request.name, deepcopy(request.arguments), request.standing)
            result = _own(request, await hooks.after_tool(use, result, Context(frame)) or result, "after_tool")
        return result


def _takes_context(function: Callable[..., Any]) -> bool:
    """False for what is surely a tool that lacks its list."""
    parameters = list(inspect.signature(function).parameters.values())
    required = [each for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    return bool(parameters) and len(required) <= 1 and parameters[0].annotation not in (str, int, float, bool)


def _own(request: ToolRequest, result: object, hook: str) -> ToolResult:
    if not isinstance(result, ToolResult) or (result.call_id, result.name) != (request.call_id, request.name):
        raise DefinitionError(f"{hook} must return a ToolResult with the call's own id and name.")
    return result


async def _run(request: ToolRequest, tool: Tool | None, frame: Frame) -> ToolResult:
    if request.refusal or tool is None:
        raise ToolError(request.refusal or f"The tool {request.name!r} is no longer available.")
    output = await call_function(frame, tool.effect, partial(tool.call, request.arguments, Context(frame)))
    return ToolResult(request.call_id, request.name, as_content(output))


def _marked(request: ToolRequest, result: ToolResult) -> ToolResult:
    """The result, saying how a person let the call through. This comes after the hooks, so that none can drop it."""
    if request.approval != "edited":
        return replace(result, approval=request.approval) if request.approval != result.approval else result
    note = Text(f"\n\nA person changed the arguments to {json.dumps(request.arguments, default=str)}.")
    return replace(result, content=(*result.content, note), approval="edited")


def own_text(result: ToolResult) -> str:
    """What the tool returned, without the note that tells the model about edited arguments."""
    return replace(result, content=result.content[:-1]).text if result.approval == "edited" else result.text


class ToolDiscovery(Definition):
    """The listing of a ToolsNode's toolsets. It is recorded, so a resumed run has the tools that it began with."""

    request_codec: Codec[str] = Codec(str)
    reply_codec: Codec[list[ToolSpec | str]] = Codec(list[ToolSpec | str])

    def __init__(self, shared: Placement, given: Callable[[Frame], Awaitable[_Given]]) -> None:
        self.name, self.uid, self._shared, self._given = shared.name, uuid4().hex, shared, given

    async def tools(self, frame: Frame, toolsets: Mapping[str, Toolset]) -> list[_Listed]:
        # A scope of their own, because the invocation's snapshots leave its earlier records behind.
        place = frame.at("toolsets").enter(frame.scope.generation)
        await place.scope.load(frame.env.journal)
        listed = await together(place, [partial(self._tools_of, each, place) for each in toolsets.values()])
        return [tool for tools in listed for tool in tools]

    def describe(self, request: str) -> StepInfo:
        return StepInfo(request, "Toolset", "step", None)

    async def serve(self, request: str, frame: Frame) -> list[ToolSpec | str]:
        _, toolsets = await self._given(frame)
        if (toolset := toolsets.get(request)) is None:
            raise DefinitionError(f"The tools function of {self.name!r} must give {request!r} each time it is called.")
        return list(await toolset.list_tools(Context(frame)))

    async def _tools_of(self, toolset: Toolset, frame: Frame) -> list[_Listed]:
        place = frame.at(segment(toolset.name))._replace(callbacks=())
        call = partial(Call, self.uid, toolset.placement(self._shared), pack(toolset.name))
        remote = Remote(workers, call) if (workers := frame.env.journal.workers_for(self.uid)) else None
        step = Step(place, "step", self.reply_codec, partial(self.serve, toolset.name), remote=remote)
        try:
            listing = await step.perform()
        except MCPUnavailable as error:
            return [error]
        tools: list[_Listed] = []
        for spec in listing:
            if isinstance(spec, str):
                tools.append(spec)
            elif tool := toolset.tool(spec):
                tool.origin = toolset.name, spec
                tools.append(tool)
        return tools


class HookedCalls:
    """The calls that hooks make to a tool. Their outcomes are stored only if a hook pauses.

    When it restarts, it gets them without a second call.
    """

    def __init__(self, call: Callable[[], Awaitable[ToolResult]], frame: Frame) -> None:
        self._call, self._frame, self._numbers = call, frame, count(1)
        self._made: list[tuple[Frame, ToolResult | Exception, list[str]]] = []
        self._unfinished = 0

    async def make(self) -> ToolResult:
        scope, place = self._frame.scope, self._frame.at(segment("call:outcome", next(self._numbers)))
        if record := place.latest:
            held = record.read(Done)
            scope.calls.skip(held.calls or ())
            if held.error:
                raise held.error.exception()
            scope.outcome.returned = True
            return place.rebuild(TOOL_RESULT, held.value)
        self._unfinished += 1
        outcome: ToolResult | Exception
        try:
            outcome = await self._call()
        except Exception as error:
            outcome = error
        # A tool that has paused restarts from its top, even if it caught the pause.
        if not scope.tracker.pauses:
            self._unfinished -= 1
            self._made.append((place, outcome, list(scope.calls.made)))
            scope.outcome.cannot_restart = False
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def keep_if_paused(self) -> None:
        if self._frame.scope.tracker.pauses and not self._unfinished:
            for place, outcome, calls in self._made:
                self._frame.env.journal.append(place.record("decision", self._held(outcome, calls)))

    def _held(self, outcome: ToolResult | Exception, calls: list[str]) -> Done:
        recorder = self._frame.env.recorder
        if isinstance(outcome, ToolResult):
            try:
                return Done(recorder.dump(TOOL_RESULT, outcome), calls=calls)
            except Exception as error:
                # A result that may not be stored is still no reason to call again.
                outcome = error
        return Done(error=recorder.failure(outcome, self._frame.address), calls=calls)

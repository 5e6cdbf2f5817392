"""Running the tool calls of one assistant message."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from greenroom.components.models.openai.hosted_calls import HostedCall
from greenroom.components.models.openai.responses_items import is_approval_request
from greenroom.components.tools.base import Tool, ToolError, ToolHooks, ToolUse, as_content, overriding
from greenroom.components.tools.toolset import ToolLike, Toolset, index_tools, split_tools
from greenroom.compose.tools.approval import ToolRequest, admit
from greenroom.compose.tools.discovery import ToolDiscovery
from greenroom.compose.tools.hooked_calls import HookedCalls
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import TOOL_RESULT, pack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Record
from greenroom.core.options import require_whole
from greenroom.core.placement import Call, Definition, Placement
from greenroom.core.steps.attempts import error_result
from greenroom.core.steps.parallel import together
from greenroom.core.steps.step import Step
from greenroom.core.threads import call_anywhere
from greenroom.schema.errors import DefinitionError, Failure
from greenroom.schema.messages import Message, Text, ToolCall, ToolResult
from greenroom.schema.usage import Usage

_EDIT_NOTE = "\n\nA person changed the arguments to "
_ONE_CALL = Usage(tool_calls=1).counts()
ToolSource = Sequence[ToolLike] | Callable[[Context], Sequence[ToolLike] | Awaitable[Sequence[ToolLike]]]


class _RequestCodec:
    def dump(self, value: ToolRequest) -> Any:
        return value.as_data()

    def load(self, data: Any) -> ToolRequest:
        return ToolRequest(**data)


class _ToolStep(Step[ToolResult]):
    review: Callable[[ToolResult, Frame], Awaitable[ToolResult]] | None = None

    async def reviewed(self, ruling: Record) -> Record:
        """The hooks get a step of their own, so that no pause or crash in them can lead to another call."""
        review, about, body = self.review, self.about, ruling.read()
        if review is None or about is None:
            return ruling

        async def work(frame: Frame) -> ToolResult:
            result = TOOL_RESULT.load(body["value"])
            try:
                result = await review(result, frame)
            except Exception as error:
                # The model must still learn that an outcome is unknown.
                result = result if result.is_error else error_result(about, Failure.of(error), returned=True)
            return frame.env.redactor.value(TOOL_RESULT, result)

        result = await Step(self.frame.at("review"), "decision", TOOL_RESULT, work).perform()
        return replace(ruling, body=pack(body | {"value": TOOL_RESULT.dump(result)}))

    def from_answer(self, result: Any) -> ToolResult:
        assert self.about is not None
        return ToolResult(self.about["call_id"], self.about["name"], as_content(result))

    def answer_schema(self) -> dict[str, Any]:
        return {}


class ToolsNode(Definition):
    """Runs up to `max_parallel` calls at once; with 1, in order. `tools` may be a function of the Context."""

    request_codec = _RequestCodec()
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
        self.placement = Placement("tools", name, self.uid, replicas)
        self.source = tools if callable(tools) else None
        self.fixed, self.toolsets = split_tools(() if callable(tools) else tools, name)
        self._discovery = ToolDiscovery(self.placement, self._toolsets_for)
        self._hooks: tuple[ToolHooks, ...] = ()

    def extended(self, tools: Sequence[ToolLike], hooks: Sequence[ToolHooks]) -> "ToolsNode":
        """Another node, with more tools, and with hooks around every call."""
        every = [*self.fixed.values(), *self.toolsets.values(), *tools]
        node = ToolsNode(every, name=self.name, max_parallel=self.max_parallel, replicas=self.placement.replicas)
        node.source, node._hooks = self.source, (*hooks, *self._hooks)
        return node

    def parts(self) -> Iterable[Definition]:
        return [self._discovery, *self.fixed.values(), *self.toolsets.values()]

    def placements(self) -> Iterable[Placement]:
        used = [self.placement] if self.source else []
        used += [toolset.placement(self.placement) for toolset in self.toolsets.values()]
        return used + [each for tool in self.fixed.values() if (each := tool.placement(self.placement))]

    async def resolve(self, frame: Frame) -> Mapping[str, Tool]:
        tools, toolsets = await self._given(frame)
        if not toolsets:
            return tools
        return index_tools([*tools.values(), *await self._discovery.tools(frame, toolsets)], self.name)

    async def _given(self, frame: Frame) -> tuple[Mapping[str, Tool], Mapping[str, Toolset]]:
        if self.source is None:
            return self.fixed, self.toolsets
        chosen = await call_anywhere(self.source, Context(frame))
        return split_tools([*chosen, *self.fixed.values(), *self.toolsets.values()], self.name)

    async def _toolsets_for(self, frame: Frame) -> Mapping[str, Toolset]:
        return (await self._given(frame))[1]

    async def answer(self, frame: Frame, message: Message, tools: Mapping[str, Tool]) -> Message:
        """Give each call exactly one result. No call waits for another's failure or pause."""
        slots = asyncio.Semaphore(self.max_parallel)

        async def run(position: int, call: ToolCall) -> ToolResult:
            place = frame.at(segment(call.name[:64], position))
            known = {call.name: HostedCall(call)} if is_approval_request(call) else tools
            async with slots:
                request = await admit(place, call, known, self._hooks, cut_short=message.finish_reason == "length")
                return await self._step(place, request, known.get(call.name)).perform()

        calls = [partial(run, position, call) for position, call in enumerate(message.tool_calls, 1)]
        return Message.tool(*await together(frame, calls))

    def _step(self, frame: Frame, request: ToolRequest, tool: Tool | None) -> Step[ToolResult]:
        step = _ToolStep(frame, "tool", TOOL_RESULT, partial(self._run, request, tool), about=request.as_data())
        step.describe = partial(self.describe, request)
        if tool is None or request.refusal:
            return step
        step.effect = tool.effect
        if self._hooks:
            step.review = partial(self._review, request)
        journal, wanted = frame.env.journal, tool.placement(self.placement)
        if wanted or tool.always_counted:
            step.usage = [frame.agent, *_ONE_CALL]
        if wanted and journal and journal.knows(self.uid):
            placement = wanted if journal.knows(wanted.uid) else self.placement
            sent = request.as_data() | ({"origin": tool.origin} if tool.origin else {})
            step.call = lambda: Call(self.uid, placement, pack(sent), tool.options.timeout)
        return step

    def describe(self, request: ToolRequest) -> StepInfo:
        tool = self.fixed.get(request.name)
        return StepInfo(request.name, type(tool).__name__ if tool else "Tool", "tool", request.arguments)

    async def serve(self, request: ToolRequest, frame: Frame) -> ToolResult:
        if request.origin:
            return await self._run(request, await self._discovery.tool(frame, request.origin), frame)
        tools, _ = await self._given(frame)
        return await self._run(request, tools.get(request.name), frame)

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
            use = ToolUse(request.call_id, request.name, deepcopy(request.arguments))
            call_next = partial(hooks.wrap_tool, use, call_next, Context(frame))
        try:
            result = _own(request, await call_next(), "wrap_tool")
        except Exception as error:
            failed = error_result(request.as_data(), Failure.of(error), frame.scope.returned)
            # Unless a hook replaces it, the error keeps its traceback.
            if (result := await self._review(request, failed, frame)) is failed:
                raise
            return result
        return await self._review(request, result, frame)

    async def _review(self, request: ToolRequest, result: ToolResult, frame: Frame) -> ToolResult:
        for hooks in overriding(self._hooks, ToolHooks.after_tool):
            use = ToolUse(request.call_id, request.name, deepcopy(request.arguments))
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
    try:
        output = await tool.call(request.arguments, Context(frame))
    finally:
        # If the tool was a graph, the steps that hooks take next belong to none of its rounds, nor to its state.
        frame.scope.round, frame.state = 0, None
    frame.scope.returned = True
    content = as_content(output)
    if request.edited:
        content += (Text(f"{_EDIT_NOTE}{json.dumps(request.arguments)}."),)
    return ToolResult(request.call_id, request.name, content)


def went_as_asked(result: ToolResult) -> bool:
    """False if the call failed or was refused, or a person changed its arguments."""
    return not result.is_error and not any(
        isinstance(block, Text) and block.text.startswith(_EDIT_NOTE) for block in result.content
    )


def own_text(result: ToolResult) -> str:
    """What the tool returned, without the note that tells the model about edited arguments."""
    texts = [block.text for block in result.content if isinstance(block, Text)]
    return "".join(texts[:-1] if len(texts) > 1 and texts[-1].startswith(_EDIT_NOTE) else texts)

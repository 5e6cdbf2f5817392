"""Deciding whether a tool call may run, and with which arguments."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_core import from_json

from greenroom.components.tools.base import Tool, ToolError, ToolHooks, ToolUse, overriding, require_returned
from greenroom.context import Context
from greenroom.core.codec import Codec, OwnCodec, json_form, plain_data, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import InterruptRecord
from greenroom.core.steps.interrupts import answer_to, asked, raise_interrupt
from greenroom.core.steps.step import Step
from greenroom.schema.errors import Failure
from greenroom.schema.messages import ToolCall

_APPROVAL = "approval"


@dataclass(slots=True)
class ToolRequest:
    """A call that has been through the gate. It is the body of the call's intent, so replays reuse it."""

    call_id: str
    name: str
    arguments: dict[str, Any]
    refusal: str | None = None
    edited: bool = False
    # Travels to the actor that runs a toolset's tool, and is not part of the intent.
    origin: list[Any] | None = None

    def as_data(self) -> dict[str, Any]:
        data = {"call_id": self.call_id, "name": self.name, "arguments": self.arguments}
        return data | ({"refusal": self.refusal} if self.refusal else {}) | ({"edited": True} if self.edited else {})


@dataclass(slots=True)
class _Verdict:
    """`arguments` is None if they are still the model's, and `gated` if the tool had no approval to consult."""

    arguments: dict[str, Any] | None = None
    refusal: str | None = None
    gated: bool | None = None


_VERDICT: Codec[_Verdict] = OwnCodec(_Verdict)


async def admit(
    frame: Frame, call: ToolCall, tools: Mapping[str, Tool], hooks: Sequence[ToolHooks], cut_short: bool
) -> ToolRequest:
    """Return the call as it is to be made or refused, or pause until a person has decided."""
    tool = tools.get(call.name)
    if intent := frame.scope.intents.get(frame.address):
        request = ToolRequest(**intent.read())
        if not request.refusal and frame.scope.latest[frame.address].phase != "done":
            _require_fit(frame, request, tool)
        return request
    if raised := asked(frame, _APPROVAL):
        return _as_decided(frame, call, tool, raised)
    arguments: dict[str, Any] = {}
    try:
        if cut_short:
            raise ToolError("The reply hit its token limit before this call was complete. Make it shorter.")
        arguments = _parse(call.arguments)
        if tool is None:
            raise ToolError(f"There is no tool {call.name!r}. The tools are: {', '.join(tools) or 'none'}.")
        rewriters = overriding(hooks, ToolHooks.before_tool)
        if not rewriters and tool.options.approval is False:
            return ToolRequest(call.id, call.name, arguments)
        judge = partial(_judge, ToolUse(call.id, call.name, arguments), tool, rewriters)
        if rewriters or callable(tool.options.approval) or tool.origin:
            # The user's code may ask, take steps and call models, so for each call it gets a step of its own.
            # That of a toolset, such as an MCP server's predicate, does not show in its tools' options.
            verdict = await Step(frame.at("gate"), "decision", _VERDICT, judge).perform()
        else:
            verdict = await judge(frame)
    except Exception as error:
        return ToolRequest(call.id, call.name, arguments, _refusal(error, frame))
    arguments = arguments if verdict.arguments is None else verdict.arguments
    if verdict.refusal or not (verdict.gated or (verdict.gated is None and tool.options.approval)):
        return ToolRequest(call.id, call.name, arguments, verdict.refusal)
    info = {"tool": tool.name, "arguments": arguments}
    expires_in = tool.options.approval_expires_in
    raised = raise_interrupt(frame, _APPROVAL, "approval", info, dict(tool.parameters), expires_in=expires_in)
    return _as_decided(frame, call, tool, raised)


async def _judge(call: ToolUse, tool: Tool, rewriters: Sequence[ToolHooks], frame: Frame) -> _Verdict:
    verdict, arguments = _Verdict(), deepcopy(call.arguments)
    try:
        for each in rewriters:
            rewritten = await each.before_tool(replace(call, arguments=arguments), Context(frame))
            require_returned(
                each, "before_tool", rewritten, dict | None, "arguments or None. To block, raise ToolError"
            )
            arguments = frame.env.redactor.data(json_form(plain_data(arguments if rewritten is None else rewritten)))
        if tool.options.approval is not False:
            arguments = tool.check(arguments)
            verdict.gated = await tool.needs_approval(arguments, Context(frame))
    except Exception as error:
        verdict.refusal = _refusal(error, frame)
    # As text, since True == 1.
    verdict.arguments = None if repr(arguments) == repr(call.arguments) else arguments
    return verdict


def _refusal(error: Exception, frame: Frame) -> str:
    return frame.env.redactor.failure(Failure.of(error)).message


def decision_on(frame: Frame) -> dict[str, Any] | None:
    """The answer to the approval of the call at this address, if it needed one."""
    raised = asked(frame, _APPROVAL)
    return unpack(raised.answer) if raised and raised.answer else None


def _require_fit(frame: Frame, request: ToolRequest, tool: Tool | None) -> None:
    """A call that is under way must be finished by a tool that can take it."""
    if tool is None:
        raise frame.misfit(f"the tool {request.name!r} no longer exists")
    # Only a call that paused is known to have fitted before.
    if frame.scope.latest[frame.address].phase == "paused":
        try:
            tool.check(request.arguments)
        except ToolError as error:
            raise frame.misfit(f"the paused call no longer fits the tool {tool.name!r} ({error})") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        arguments = from_json(text or "{}", allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise ToolError(f"The arguments are not valid JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise ToolError("The arguments must be a JSON object.")
    return arguments


def _as_decided(frame: Frame, call: ToolCall, tool: Tool | None, raised: InterruptRecord) -> ToolRequest:
    answer = answer_to(frame, raised)
    shown = raised.record.read()
    proposed = shown["info"]["arguments"]
    if answer["kind"] == "expired":
        return ToolRequest(call.id, call.name, proposed, "Nobody approved this call in time, so it was not run.")
    if answer["kind"] == "reject":
        refusal = f"A person rejected this call, so it was not run. {answer['reason']}".strip()
        return ToolRequest(call.id, call.name, proposed, refusal)
    if tool is None:
        raise frame.misfit(f"the approved tool {call.name!r} no longer exists")
    approved = proposed if answer["arguments"] is None else answer["arguments"]
    try:
        tool.check(approved)
    except ToolError as error:
        if shown["schema"] != tool.parameters:
            raise frame.misfit(f"the approved call no longer fits the tool {tool.name!r} ({error})") from None
        return ToolRequest(call.id, call.name, approved, f"A person edited this call, but it was not run. {error}")
    return ToolRequest(call.id, call.name, approved, edited=approved != proposed)

"""Deciding whether a tool call may run, and with which arguments."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_core import from_json

from greenroom.components.tools.base import Tool, ToolError, ToolHooks, ToolUse, overriding, require_returned
from greenroom.components.tools.near_misses import json_in, unquoted
from greenroom.context import Context
from greenroom.core.addresses import name_of
from greenroom.core.codec import Codec, OwnCodec, json_form, plain_data
from greenroom.core.frame import Frame
from greenroom.core.journal.inbox import Answer, InterruptRecord
from greenroom.core.journal.records import Asked, Started, ToolRequest
from greenroom.core.steps.interrupts import ask, asked, expiry, last_asked
from greenroom.core.steps.step import Step
from greenroom.schema.errors import InvalidAnswer
from greenroom.schema.interrupts import Approve, Reject, StandingApproval
from greenroom.schema.messages import ToolCall
from greenroom.workspace.facts import Fact

_APPROVAL = "approval"


@dataclass(slots=True)
class _Verdict:
    """What hooks and predicates made of a call.

    `arguments` is None if they are still the model's, and `gated` if the tool had no approval to consult.
    """

    arguments: dict[str, Any] | None = None
    refusal: str | None = None
    gated: bool | None = None


_VERDICT: Codec[_Verdict] = OwnCodec(_Verdict)


async def admit(
    frame: Frame, call: ToolCall, position: int, tools: Mapping[str, Tool], hooks: Sequence[ToolHooks], cut_short: bool
) -> ToolRequest:
    """Return the call as it is to be made or refused, or pause until a person has decided."""
    tool = tools.get(call.name)
    if (intent := frame.scope.records.intents.get(frame.address)) and (request := intent.read(Started).tool):
        if not request.refusal:
            _require_fit(frame, request, tool)
        return request
    if frame.env.journal.interrupts and (raised := asked(frame, _APPROVAL)):
        return await _as_answered(
            frame, ToolRequest(call.id, call.name, raised.asked.info["arguments"], position), tool
        )
    arguments: dict[str, Any] = {}
    try:
        if cut_short:
            raise ToolError("The reply hit its token limit before this call was complete. Make it shorter.")
        arguments = read_arguments(call.arguments, tool)
        if tool is None:
            raise ToolError(f"There is no tool {call.name!r}. The tools are: {', '.join(tools) or 'none'}.")
        rewriters = overriding(hooks, ToolHooks.before_tool)
        if not rewriters and tool.options.approval is False:
            return ToolRequest(call.id, call.name, arguments, position)
        judge = partial(_judge, ToolUse(call.id, call.name, arguments), tool, rewriters)
        if rewriters or callable(tool.options.approval) or tool.origin:
            # The user's code may ask, take steps and call models, so for each call it gets a step of its own.
            # That of a toolset, such as an MCP server's predicate, does not show in its tools' options.
            verdict = await Step(frame.at("gate"), "decision", _VERDICT, judge).perform()
        else:
            verdict = await judge(frame)
    except Exception as error:
        return ToolRequest(call.id, call.name, arguments, position, _refusal(error, frame))
    arguments = arguments if verdict.arguments is None else verdict.arguments
    request = ToolRequest(call.id, call.name, arguments, position, verdict.refusal)
    gated = verdict.gated or (verdict.gated is None and tool.options.approval)
    if verdict.refusal or not gated:
        return request
    if standing := await _standing_approval(frame, tool, arguments).get():
        return replace(request, approval="approved", standing=StandingApproval(*json.loads(standing)))
    return await _as_answered(frame, request, tool)


def _standing_approval(frame: Frame, tool: Tool, arguments: dict[str, Any]) -> Fact:
    """Tools in different places may share a name, so the place counts. A fork has another id, and so inherits none."""
    run, place = frame.env.run, [name_of(each) for each in frame.place.split("/")]
    call = tool.name, json.dumps(arguments, sort_keys=True, default=repr)
    return Fact(frame, "approval", run.session or run.run_id, frame.agent, place, call)


async def _as_answered(frame: Frame, request: ToolRequest, tool: Tool | None) -> ToolRequest:
    request, raised = _as_decided(frame, request, tool), last_asked(frame, _APPROVAL)
    if tool and request.approval and raised and isinstance(answer := raised.answer, Approve) and answer.always:
        given = json.dumps([frame.env.run.run_id, raised.id, answer.by])
        arguments = tool.check(request.arguments) if request.approval == "edited" else request.arguments
        await _standing_approval(frame, tool, arguments).set(given)
    return request


async def _judge(call: ToolUse, tool: Tool, rewriters: Sequence[ToolHooks], frame: Frame) -> _Verdict:
    verdict, arguments = _Verdict(), deepcopy(call.arguments)
    try:
        for each in rewriters:
            rewritten = await each.before_tool(replace(call, arguments=arguments), Context(frame))
            require_returned(
                each, "before_tool", rewritten, dict | None, "arguments or None. To block, raise ToolError"
            )
            arguments = json_form(plain_data(arguments if rewritten is None else rewritten))
            arguments = frame.env.recorder.redactor.data(arguments)
        if tool.options.approval is not False:
            arguments = tool.check(arguments)
            verdict.gated = await tool.needs_approval(arguments, Context(frame))
    except Exception as error:
        verdict.refusal = _refusal(error, frame)
    # As text, since True == 1.
    verdict.arguments = None if repr(arguments) == repr(call.arguments) else arguments
    return verdict


def _refusal(error: Exception, frame: Frame) -> str:
    return frame.env.recorder.failure(error).message


def decision_on(frame: Frame) -> Answer | None:
    """The answer to the approval of the call at this address, if it needed one."""
    raised = last_asked(frame, _APPROVAL)
    return raised.answer if raised else None


def _require_fit(frame: Frame, request: ToolRequest, tool: Tool | None) -> None:
    """A call that is under way must be finished by a tool that can take it."""
    phase = frame.scope.records.latest[frame.address].phase
    if tool is None and phase != "done":
        raise frame.misfit(f"the tool {request.name!r} no longer exists")
    # Only a call that paused is known to have fitted before.
    if tool and phase == "paused":
        try:
            tool.check(request.arguments)
        except ToolError as error:
            raise frame.misfit(f"the paused call no longer fits the tool {tool.name!r} ({error})") from None


def read_arguments(text: str, tool: Tool | None) -> dict[str, Any]:
    """Near misses are repaired here, so that hooks, the person who approves and the tool see the same arguments."""
    try:
        try:
            arguments = from_json(text.strip() or "{}", allow_inf_nan=False)
        except ValueError:
            arguments = from_json(json_in(text), allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise ToolError(f"The arguments are not valid JSON: {error}.") from None
    if tool and not _is_plain(arguments, tool.parameters.get("properties")):
        arguments = unquoted(arguments, {"type": "object", **tool.parameters})
    if not isinstance(arguments, dict):
        raise ToolError("The arguments must be a JSON object.")
    return arguments


def _is_plain(arguments: Any, properties: Any) -> bool:
    """Whether it has only numbers, and text where text is declared. Most calls do, and need no repair."""
    match arguments, properties:
        case dict(), dict():
            others = (name for name, value in arguments.items() if isinstance(value, str | list | dict))
            return all(
                isinstance(each := properties.get(name), dict) and each.get("type") == "string" for name in others
            )
    return False


def _as_decided(frame: Frame, request: ToolRequest, tool: Tool | None) -> ToolRequest:
    def accept(answer: Answer, raised: InterruptRecord) -> ToolRequest:
        shown = raised.asked
        proposed = replace(request, arguments=shown.info["arguments"])
        if isinstance(answer, Reject):
            return replace(proposed, refusal=f"A person rejected this call, so it was not run. {answer.reason}".strip())
        if not isinstance(answer, Approve):
            return replace(proposed, refusal="Nobody approved this call in time, so it was not run.")
        if tool is None:
            raise frame.misfit(f"the approved tool {request.name!r} no longer exists")
        approved = proposed.arguments if answer.arguments is None else answer.arguments
        try:
            tool.check(approved)
        except ToolError as error:
            if shown.schema != tool.parameters:
                raise frame.misfit(f"the approved call no longer fits the tool {tool.name!r} ({error})") from None
            if answer.arguments is None:
                return replace(proposed, refusal=str(error))
            raise InvalidAnswer(str(error)) from None
        return replace(request, arguments=approved, approval="approved" if approved == proposed.arguments else "edited")

    name, schema = (tool.name, dict(tool.parameters)) if tool else (request.name, {})
    info = {"tool": name, "arguments": request.arguments}
    expires_at = expiry(tool.options.approval_expires_in if tool else None)
    return ask(frame, Asked(_APPROVAL, "approval", info, schema, name, expires_at=expires_at), accept)

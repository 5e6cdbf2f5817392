"""Span names and attributes, by OpenTelemetry's GenAI conventions."""

import json
from typing import Any

from greenroom.core.codec import MESSAGE, TOOL_RESULT
from greenroom.core.journal.records import Done
from greenroom.observability.timeline import TimedStep
from greenroom.schema.messages import Message, Reasoning, Text, ToolCall

_PROVIDERS = {"AnthropicChat": "anthropic", "OpenAIChat": "openai", "OpenAIResponses": "openai"}
_FINISH_REASONS = {"tool_calls": "tool_call"}


def describe(step: TimedStep, content: bool) -> tuple[str, dict[str, Any]]:
    """An attribute that is None does not apply."""
    if step.kind == "model":
        operation, name, attributes = "chat", step.intent.model or "", _chat(step, content)
    elif step.kind == "tool":
        operation, (name, attributes) = "execute_tool", _tool(step, content)
    elif step.kind == "agent" or step.is_agent:
        operation, name = "invoke_agent", step.name
        attributes = {"gen_ai.agent.name": name, "gen_ai.provider.name": _provider(step)}
    elif step.kind == "run":
        operation, name, attributes = "invoke_workflow", step.name, {"gen_ai.workflow.name": step.name}
    else:
        return f"{step.kind} {step.name}", {}
    return f"{operation} {name}".strip(), {"gen_ai.operation.name": operation, **attributes}


def _provider(step: TimedStep) -> str | None:
    return step.model_type and _PROVIDERS.get(step.model_type, step.model_type)


def _chat(step: TimedStep, content: bool) -> dict[str, Any]:
    reply = MESSAGE.load(step.result.value) if isinstance(step.result, Done) else None
    return {
        "gen_ai.provider.name": _provider(step),
        "gen_ai.request.model": step.intent.model,
        "gen_ai.response.model": step.answered_by,
        "gen_ai.agent.name": step.intent.speaker,
        "gen_ai.usage.input_tokens": step.usage.input_tokens,
        "gen_ai.usage.output_tokens": step.usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": step.usage.cached_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": step.usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": step.usage.reasoning_tokens or None,
        "gen_ai.response.finish_reasons": [reply.finish_reason] if reply and reply.finish_reason else None,
        "gen_ai.output.messages": _json([_output(reply)]) if content and reply else None,
    }


def _tool(step: TimedStep, content: bool) -> tuple[str, dict[str, Any]]:
    call = step.intent.tool
    attributes = {"gen_ai.tool.name": step.name, "gen_ai.tool.call.id": call.call_id if call else None}
    if content and call:
        attributes["gen_ai.tool.call.arguments"] = _json(call.arguments)
    if content and isinstance(step.result, Done):
        attributes["gen_ai.tool.call.result"] = TOOL_RESULT.load(step.result.value).text
    return step.name, attributes


def _output(reply: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    for block in reply.content:
        if isinstance(block, Text | Reasoning):
            parts.append({"type": block.type, "content": block.text})
        elif isinstance(block, ToolCall):
            parts.append({"type": "tool_call", "id": block.id, "name": block.name, "arguments": block.arguments})
    reason = reply.finish_reason or "stop"
    return {"role": "assistant", "parts": parts, "finish_reason": _FINISH_REASONS.get(reason, reason)}


def _json(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)

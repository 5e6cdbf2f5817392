"""Stopping a model that, though corrected, keeps sending calls or answers that cannot be read."""

from collections.abc import Mapping, Sequence

from pydantic import ValidationError

from greenroom.agents.output import OutputTool
from greenroom.components.tools.base import Tool
from greenroom.compose.tools.approval import read_arguments
from greenroom.core.codec import explain
from greenroom.schema.errors import LimitReached
from greenroom.schema.messages import Message, ToolCall

MAX_MISSES = 3


def require_progress(agent: str, messages: Sequence[Message], tools: Mapping[str, Tool]) -> None:
    """Raise if each of the last replies was a miss. A tool that ran and failed is no miss."""
    problems: list[str] = []
    results = []
    for message in reversed(messages):
        if message.role == "tool":
            results = message.tool_results
        elif message.role == "assistant":
            if not message.tool_calls:
                problem = _problem_with_answer(message, tools.get(OutputTool.name))
            elif all(each.is_error for each in results) and not any(_fits(each, tools) for each in message.tool_calls):
                problem = " ".join(each.text for each in results)
            else:
                return
            if not problem:
                return
            problems.append(problem)
            if len(problems) == MAX_MISSES:
                raise LimitReached(
                    f"The model of agent {agent!r} gave no usable call or answer in {MAX_MISSES} tries. "
                    f"Use simpler types or a stronger model. The last try: {problems[0][:1000]}"
                )


def _problem_with_answer(reply: Message, tool: Tool | None) -> str | None:
    try:
        if isinstance(tool, OutputTool) and reply.finish_reason != "pause":
            tool.parse_reply(reply)
    except ValidationError as error:
        return f"{explain(error)}. It said: {reply.text}"
    return None


def _fits(call: ToolCall, tools: Mapping[str, Tool]) -> bool:
    if (tool := tools.get(call.name)) is None:
        return False
    try:
        tool.check(read_arguments(call.arguments, tool))
    except Exception:
        # A user's validator may raise anything.
        return False
    return True

"""The tools by which a model passes its turn on: transfer, exit and break."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any, Self

from greenroom.agents.flow_agent import FlowAgent
from greenroom.agents.output import OutputTool
from greenroom.components.tools.base import InlineTool, Tool, ToolError
from greenroom.context import Context
from greenroom.core.codec import Codec
from greenroom.core.journal.records import Action
from greenroom.schema.messages import Message


class ConversationTool(InlineTool):
    """A tool that runs beside the agent that calls it, and reads its messages up to the reply with the call."""

    messages: Sequence[Message] | None = None

    def within(self, messages: Sequence[Message]) -> Self:
        bound = copy(self)
        bound.messages = messages
        return bound

    def conversation(self) -> Sequence[Message]:
        if self.messages is None:
            raise ToolError(f"The tool {self.name!r} reads a conversation, so only an Agent can call it.")
        return self.messages


class TransferTool(ConversationTool):
    """The tool by which a model asks for a transfer. The agent's loop makes it, once the call has its result."""

    def __init__(self, flow: FlowAgent[Any]) -> None:
        target = flow.agent
        self.target, self.name = flow, f"transfer_to_{target.name}"
        self.description = f"Hand the conversation to {target.name}, who can read it all. {target.description}".strip()
        note = {"type": "string", "description": "What you want done, if the conversation does not make it plain."}
        self.parameters = {"type": "object", "properties": {"note": note}}

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        if len(self.conversation()[-1].tool_calls) > 1:
            raise ToolError("Nothing was transferred. A transfer must be the only call in its reply.")
        return f"Transferred to {self.target.agent.name}."


def transfer_in(message: Message, tools: Mapping[str, Tool]) -> FlowAgent[Any] | None:
    """The agent that a message of results has accepted a transfer to."""
    accepted = (tools.get(result.name) for result in message.tool_results if not result.is_error)
    return next((tool.target for tool in accepted if isinstance(tool, TransferTool)), None)


class ActionTool(OutputTool[Any]):
    """A tool that ends an agent's turn with an action. It takes the answer, so the output keeps its type."""

    def __init__(self, name: str, action: Action, description: str, output: Codec[Any] | None = None) -> None:
        super().__init__(output or Codec(str))
        self.name, self.description = name, description
        self.action: Action = action

    def giving(self, output: Codec[Any]) -> "ActionTool":
        return ActionTool(self.name, self.action, self.description, output)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        if self._codec.annotation is str:
            return str(self._arguments.parse(arguments, "answer"))
        return await super().run(arguments, ctx)


def giving(output: Codec[Any], tools: Iterable[Tool]) -> list[Tool]:
    return [tool.giving(output) if isinstance(tool, ActionTool) else tool for tool in tools]


exit_flow = ActionTool("exit", "exit", "End the whole task with this answer. No other agent will work on it.")
break_loop = ActionTool("break_loop", "break", "Give your answer and stop the loop: the work needs no more rounds.")
transfer_to_parent = ActionTool(
    "transfer_to_parent", "back", "Hand the conversation back to the agent that gave it to you, with what you found."
)

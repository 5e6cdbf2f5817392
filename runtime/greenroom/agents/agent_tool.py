"""An agent as another's tool."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from greenroom.agents.attribution import attributed
from greenroom.agents.flow_agent import FlowAgent, Flowing
from greenroom.agents.transfer import ConversationTool
from greenroom.compose.runnable import RunnableTool
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Started
from greenroom.core.placement import Definition, Placement
from greenroom.schema.messages import Message


class AgentTool(RunnableTool):
    """An agent as a tool. A call goes to the agent's own actor, with a clean context.

    Its pauses pass up to the caller as a CompositeInterrupt.
    """

    def placement(self, shared: Placement) -> Placement:
        return self.runnable.placement

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        return await FlowAgent(cast(Flowing[Any], self.runnable)).answer_call(
            self.arguments.as_text(arguments), ctx.frame
        )

    async def delegate(self, arguments: dict[str, Any], frame: Frame, before: Sequence[Message] = ()) -> Any:
        """Make the call for another tool, as a step at `frame`. The agent reads `before` first."""
        messages = [*before, Message.user(self.arguments.as_text(arguments))]
        return await self.runnable.step(frame, messages, Started()).perform()


class HistoryAgentTool(ConversationTool):
    """An AgentTool whose agent reads the caller's messages first. Only the call's own arguments are stored."""

    always_counted = True

    def __init__(self, tool: AgentTool) -> None:
        self._tool, self.name, self.description = tool, tool.name, tool.description
        self.parameters, self.options = tool.parameters, tool.options

    def parts(self) -> Iterable[Definition]:
        return self._tool.parts()

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._tool.check(arguments)

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        return await self._tool.needs_approval(arguments, ctx)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        history = attributed(ctx.frame.agent, self.conversation()[:-1])
        return await self._tool.delegate(arguments, ctx.frame.at(segment(self._tool.runnable.name)), history)

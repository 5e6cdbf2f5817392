"""The agent that asks a model, runs the tools it calls, and repeats."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import FrozenInstanceError

from greenroom.agents.base import BaseAgent, Out
from greenroom.agents.conversation import Conversation
from greenroom.agents.loop import AgentLoop
from greenroom.agents.output import OutputTool
from greenroom.components.models.base import ChatModel
from greenroom.components.tools.base import Tool
from greenroom.components.tools.toolset import index_tools
from greenroom.compose.tools_node import ToolsNode, ToolSource
from greenroom.core.context import Context
from greenroom.core.placement import Definition
from greenroom.core.threads import call_anywhere
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

ModelSource = ChatModel | Callable[[Context], ChatModel | Awaitable[ChatModel]]
Instruction = str | Callable[[Context], str | Awaitable[str]]


class Agent(BaseAgent[Out]):
    """Immutable. `model`, `tools` and `instruction` may be functions of the Context."""

    def __init__(
        self,
        name: str,
        model: ModelSource,
        *,
        description: str = "",
        instruction: Instruction = "",
        tools: ToolSource | ToolsNode = (),
        output_type: type[Out] = str,  # type: ignore[assignment]
        max_iterations: int = 20,
        replicas: int | None = None,
    ) -> None:
        super().__init__(name, description=description, output_type=output_type, replicas=replicas)
        if not isinstance(model, ChatModel) and not callable(model):
            raise DefinitionError(f"Agent {name!r} needs a model object, such as OpenAIChat({model!r}).")
        if not isinstance(instruction, str) and not callable(instruction):
            raise DefinitionError(f"The instruction of agent {name!r} must be text, or a function of the Context.")
        self.model, self.instruction, self.max_iterations = model, instruction, max_iterations
        self.tools_node = tools if isinstance(tools, ToolsNode) else ToolsNode(tools, name=name, replicas=replicas)
        self.output_tool = None if output_type is str else OutputTool(self.reply_codec)
        self.with_output_tool(self.tools_node.fixed)
        self._built = True

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and "_built" in vars(self):
            raise FrozenInstanceError(f"An Agent is immutable: build another to change its {name}.")
        super().__setattr__(name, value)

    def parts(self) -> Iterable[Definition]:
        return [self.tools_node, *self.subagents]

    def prepare(self) -> None:
        if isinstance(self.model, ChatModel):
            self.model.prepare()

    def with_output_tool(self, tools: Mapping[str, Tool]) -> Mapping[str, Tool]:
        return index_tools([*tools.values(), self.output_tool], self.name) if self.output_tool else tools

    async def run(self, messages: Sequence[Message], ctx: Context) -> Out:
        tools = self.with_output_tool(await self.tools_node.resolve(ctx.frame))
        model = self.model if isinstance(self.model, ChatModel) else await call_anywhere(self.model, ctx)
        instruction = (
            self.instruction if isinstance(self.instruction, str) else await call_anywhere(self.instruction, ctx)
        )
        parts = self.tools_node, self.output_tool, self.max_iterations, Conversation(messages)
        output: Out = await AgentLoop(self.name, model, instruction, tools, *parts).run(ctx.frame)
        return output

"""The agent that asks a model, runs the tools it calls, and repeats."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import FrozenInstanceError
from functools import partial
from types import NoneType
from typing import Any

from typing_extensions import TypeForm

from greenroom.agents.base import BaseAgent, Out
from greenroom.agents.loop import AgentLoop
from greenroom.agents.middleware.base import AgentSetup, Middleware, tools_of
from greenroom.agents.output import OutputTool
from greenroom.agents.transfer import TransferTool, giving
from greenroom.components.models.base import ChatModel, ModelSource, model_from, model_source
from greenroom.components.tools.base import Tool, overriding, require_returned
from greenroom.components.tools.toolset import index_tools
from greenroom.compose.tools.node import ToolsNode, ToolSource
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.frame import Frame
from greenroom.core.functions import call_anywhere
from greenroom.core.options import require_whole
from greenroom.core.placement import Definition
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

Instruction = str | Callable[[Context], str | Awaitable[str]]


class Agent(BaseAgent[Out]):
    """An agent that asks a model, runs the tools that it calls, and repeats until it answers.

    It is immutable. `model`, `tools` and `instruction` may be functions of the Context.
    """

    steerable = True
    # Whether the turn comes back after a transfer even if the subagent does not send it back.
    takes_turn_back = False

    def __init__(
        self,
        name: str,
        model: ModelSource,
        *,
        description: str = "",
        instruction: Instruction = "",
        tools: ToolSource | ToolsNode = (),
        subagents: Sequence[BaseAgent[Any]] = (),
        output_type: TypeForm[Out] = str,  # type: ignore[assignment]
        output_key: str | None = None,
        middleware: Sequence[Middleware] = (),
        max_iterations: int = 20,
        replicas: int | None = None,
    ) -> None:
        super().__init__(
            name,
            description=description,
            output_type=output_type,
            subagents=subagents,
            output_key=output_key,
            replicas=replicas,
        )
        self.model = model_source(f"Agent {name!r}", model)
        if not isinstance(instruction, str) and not callable(instruction):
            raise DefinitionError(f"The instruction of agent {name!r} must be text, or a function of the Context.")
        require_whole(f"max_iterations of agent {name!r}", max_iterations, 1)
        self.instruction, self.max_iterations = instruction, max_iterations
        if not isinstance(middleware, Sequence) or not all(isinstance(each, Middleware) for each in middleware):
            raise DefinitionError(f"The middleware of agent {name!r} is a list of Middleware instances.")
        self.middleware = tuple(middleware)
        node = tools if isinstance(tools, ToolsNode) else ToolsNode(tools, name=name, replicas=replicas)
        added = tools_of(middleware, name)
        self.tools_node = node.extended(added, middleware) if middleware else node
        self.output_tool = None if output_type is str else OutputTool(self.reply_codec)
        self._own_tools: list[Tool] = [TransferTool(each.flow) for each in self.subagents]
        self._own_tools += [self.output_tool] if self.output_tool else []
        self._with_own_tools(self.tools_node.fixed)
        for each in self.middleware:
            each.check(self.middleware, self.tools_node.fixed)
        node = self.tools_node
        self.may_have_effects = bool(node.fixed or node.toolsets or node.source or subagents or middleware)
        self._built = True

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and "_built" in vars(self):
            raise FrozenInstanceError(f"An Agent is immutable: build another to change its {name}.")
        super().__setattr__(name, value)

    def parts(self) -> Iterable[Definition]:
        return [self.tools_node, *self.subagents]

    def redaction_rules(self) -> Iterable[Callable[[str], str]]:
        return [each.screen for each in overriding(self.middleware, Middleware.screen)]

    def prepare(self) -> None:
        if isinstance(self.model, ChatModel):
            self.model.prepare()

    def _with_own_tools(self, tools: Mapping[str, Tool]) -> Mapping[str, Tool]:
        if not self._own_tools:
            return tools
        return index_tools([*giving(self.reply_codec, tools.values()), *self._own_tools], self.name)

    async def run(self, messages: Sequence[Message], ctx: Context) -> Out:
        try:
            return await self._run(messages, ctx)
        except Exception as error:
            for middleware in self.middleware:
                output: Out | None = await middleware.on_error(error, ctx)
                if output is not None:
                    ctx.frame.scope.outcome.done.fallback = True
                    return output
            raise

    async def _run(self, messages: Sequence[Message], ctx: Context) -> Out:
        tools, notes = await self.tools_node.resolve(ctx.frame)
        tools = self._with_own_tools(tools)
        model = await model_from(f"Agent {self.name!r}", self.model, ctx)
        instruction = (
            self.instruction if isinstance(self.instruction, str) else await call_anywhere(self.instruction, ctx)
        )
        if notes:
            instruction = "\n\n".join(filter(None, [instruction, *notes]))
        setup = AgentSetup(instruction, model, dict(tools), given := tuple(messages))
        for middleware in self.middleware:
            returned: object = await middleware.before_agent(setup, ctx)  # type: ignore[func-returns-value]
            require_returned(middleware, "before_agent", returned, NoneType, "None, and change `setup` in place")
        if added := [name for name, tool in setup.tools.items() if tools.get(name) is not tool]:
            raise DefinitionError(f"before_agent added the tool {added[0]!r}. Add tools with Middleware.tools instead.")
        if tuple(setup.messages) != given:
            raise DefinitionError("before_agent changed setup.messages. Edit history in before_model instead.")
        loop = AgentLoop(self, setup, ctx.frame)
        try:
            output: Out = await loop.run()
        finally:
            ctx.frame.scope.outcome.history = loop.conversation.messages
        frame = loop.with_outputs(ctx.frame)
        if steered := loop.conversation.steered:
            # The closing hooks may have taken steps on an earlier output, which must not stand for this one.
            frame = frame.at(segment("steered", steered))
        return await frame.run(partial(self._after_agent, output)) if self.middleware else output

    async def _after_agent(self, output: Out, frame: Frame) -> Out:
        for middleware in self.middleware:
            changed = await middleware.after_agent(output, Context(frame))
            output = output if changed is None else changed
        return output

"""The agent that asks a model, runs the tools it calls, and repeats."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import FrozenInstanceError, dataclass
from typing import Any, Generic

from pydantic import ValidationError

from greenroom.agents.base import BaseAgent, Out
from greenroom.agents.conversation import Conversation, apply_edit, edit_between
from greenroom.agents.history import HISTORY_EDIT
from greenroom.agents.output import OutputTool
from greenroom.components.models.base import ChatModel
from greenroom.components.tools.base import Tool
from greenroom.components.tools.toolset import index_tools
from greenroom.compose.model_step import model_step
from greenroom.compose.scheduler import END, Node, Plan, Schedule
from greenroom.compose.tools_node import ToolsNode, ToolSource, own_text
from greenroom.core.codec import PLAIN
from greenroom.core.context import Context
from greenroom.core.frame import Frame
from greenroom.core.journal import SafePoint
from greenroom.core.placement import Definition
from greenroom.core.signals import Halt
from greenroom.core.steps import Step
from greenroom.core.threads import call_anywhere
from greenroom.schema.errors import DefinitionError, Failure, LimitReached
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
        loop = _Loop(self, model.bind_tools([tool.spec for tool in tools.values()]), instruction, tools, messages)
        plan = Plan({"model": Node(loop.ask_model, loop.route), "tools": Node(loop.run_tools, loop.route)}, "model")
        await Schedule(plan, ctx.frame, loop.conversation).run(None)
        assert loop.finished is not None
        return loop.finished.output


@dataclass(frozen=True, slots=True)
class _Finished(Generic[Out]):
    output: Out


class _Loop(Generic[Out]):
    """The two nodes of one invocation. Each changes the conversation only once nothing can pause."""

    def __init__(
        self,
        agent: Agent[Out],
        model: ChatModel,
        instruction: str,
        tools: Mapping[str, Tool],
        given: Sequence[Message],
    ) -> None:
        self._agent, self._model, self._tools = agent, model, tools
        self._system = [Message.system(instruction)] if instruction else []
        self.conversation = Conversation(given)
        self.finished: _Finished[Out] | None = None

    def route(self, _: None) -> Sequence[str]:
        if self.finished:
            return [END]
        return ["tools" if self.conversation.messages[-1].tool_calls else "model"]

    async def ask_model(self, _: None, frame: Frame) -> None:
        conversation = self.conversation
        _stop_if_asked(frame, "after_tools")
        if conversation.iterations >= self._agent.max_iterations:
            raise LimitReached(self._out_of_iterations())
        reply = await model_step(frame, self._model, lambda: [*self._system, *conversation.messages]).perform()
        conversation.messages.append(reply)
        conversation.iterations += 1
        if not reply.tool_calls and not self._finish(reply.text):
            reminder = Message.user(f"Give your answer by calling the tool {OutputTool.name}.")
            await self._edit(frame, [*conversation.messages, reminder])

    async def run_tools(self, _: None, frame: Frame) -> None:
        _stop_if_asked(frame, "after_model")
        results = await self._agent.tools_node.answer(frame, self.conversation.messages[-1], self._tools)
        self.conversation.messages.append(results)
        for result in results.tool_results:
            tool = self._tools.get(result.name)
            if tool and tool.options.return_direct and not result.is_error:
                self._finish(own_text(result))

    def _finish(self, text: str) -> bool:
        output_tool = self._agent.output_tool
        with suppress(ValidationError):
            output: Any = output_tool.parse(text) if output_tool else text
            self.finished = _Finished(output)
        return self.finished is not None

    async def _edit(self, frame: Frame, edited: Sequence[Message]) -> None:
        """Change history on the record, so that the session shows what the model saw."""
        messages = self.conversation.messages

        async def work(_: Frame) -> Any:
            return edit_between(messages, edited)

        edit = await Step(frame.at(HISTORY_EDIT), "decision", PLAIN, work).perform()
        self.conversation.messages = apply_edit(messages, edit)

    def _out_of_iterations(self) -> str:
        messages = self.conversation.messages
        said = next((each.text for each in reversed(messages) if each.role == "assistant" and each.text), "")
        results = " ".join(result.text for result in messages[-1].tool_results)
        return " ".join(
            [
                f"Agent {self._agent.name!r} made {self.conversation.iterations} model calls without finishing "
                "(max_iterations).",
                *([f"It last said: {said[:1000]}"] if said else []),
                *([f"Its last results: {results[:1000]}"] if results else []),
            ]
        )


def _stop_if_asked(frame: Frame, point: SafePoint) -> None:
    """Only new work is refused: a replay runs on to where the run really stands."""
    journal = frame.env.journal
    if journal is None or journal.cancel_mode not in (point, "safe_point"):
        return
    if not any(record.round >= frame.scope.round for record in frame.scope.latest.values()):
        raise Halt(Failure.cancelled("The run was cancelled."))

"""One invocation of an Agent: a graph of two nodes, model and tools."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from greenroom.agents.conversation import Conversation, apply_edit, edit_between
from greenroom.agents.history import HISTORY_EDIT
from greenroom.agents.output import OutputTool
from greenroom.components.models.base import ChatModel
from greenroom.components.tools.base import Tool
from greenroom.compose.model_step import model_step
from greenroom.compose.plan import END, START, Arrivals, Node, Plan
from greenroom.compose.scheduler import Schedule
from greenroom.compose.tools_node import ToolsNode, own_text
from greenroom.core.codec import PLAIN
from greenroom.core.frame import Frame
from greenroom.core.journal import SafePoint
from greenroom.core.pipes import Pipe
from greenroom.core.steps import Step
from greenroom.schema.errors import LimitReached
from greenroom.schema.messages import Message


@dataclass
class _Phase(Node):
    work: Callable[[Frame], Awaitable[None]]
    following: Callable[[], str]
    safe_point: SafePoint | None = None

    async def run(self, arrivals: Arrivals, frame: Frame, outlet: Pipe | None) -> None:
        frame.state = None
        await self.work(frame)

    async def route(self, output: Any, frame: Frame) -> Mapping[str, Any]:
        return {self.following(): None}


@dataclass
class AgentLoop:
    """Each node changes the conversation only once nothing in it can pause."""

    name: str
    model: ChatModel
    instruction: str
    tools: Mapping[str, Tool]
    tools_node: ToolsNode
    output_tool: OutputTool[Any] | None
    max_iterations: int
    conversation: Conversation
    _output: tuple[Any] | None = None

    async def run(self, frame: Frame) -> Any:
        self._system = [Message.system(self.instruction)] if self.instruction else []
        self.model = self.model.bind_tools([tool.spec for tool in self.tools.values()])
        nodes = {
            START: _Phase(self._ask_model, lambda: "model"),
            "model": _Phase(self._ask_model, self._following, "after_tools"),
            "tools": _Phase(self._run_tools, self._following, "after_model"),
        }
        frame.state = self.conversation
        return await Schedule(Plan(nodes), frame).run(None, self._result)

    def _following(self) -> str:
        if self._output:
            return END
        return "tools" if self.conversation.messages[-1].tool_calls else "model"

    async def _result(self, _: Arrivals) -> Any:
        assert self._output is not None
        return self._output[0]

    async def _ask_model(self, frame: Frame) -> None:
        conversation = self.conversation
        if conversation.iterations >= self.max_iterations:
            raise LimitReached(self._out_of_iterations())
        reply = await model_step(frame, self.model, lambda: [*self._system, *conversation.messages]).perform()
        conversation.messages.append(reply)
        conversation.iterations += 1
        if not reply.tool_calls and not self._finish(reply.text):
            reminder = Message.user(f"Give your answer by calling the tool {OutputTool.name}.")
            await self._edit(frame, [*conversation.messages, reminder])

    async def _run_tools(self, frame: Frame) -> None:
        results = await self.tools_node.answer(frame, self.conversation.messages[-1], self.tools)
        self.conversation.messages.append(results)
        for result in results.tool_results:
            tool = self.tools.get(result.name)
            if tool and tool.options.return_direct and not result.is_error:
                self._finish(own_text(result))

    def _finish(self, text: str) -> bool:
        with suppress(ValidationError):
            self._output = (self.output_tool.parse(text) if self.output_tool else text,)
        return self._output is not None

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
                f"Agent {self.name!r} made {self.conversation.iterations} model calls",
                "without finishing (max_iterations).",
                *([f"It last said: {said[:1000]}"] if said else []),
                *([f"Its last results: {results[:1000]}"] if results else []),
            ]
        )

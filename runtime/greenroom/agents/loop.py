"""One invocation of an Agent: a graph of model and tools, and of a transfer to another agent."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import Any, Protocol

from pydantic import ValidationError

from greenroom.agents import background
from greenroom.agents.attribution import attributed
from greenroom.agents.flow_agent import Report, as_text
from greenroom.agents.history import (
    EDIT,
    Conversation,
    Edit,
    apply_edit,
    ask_past_unanswered,
    edit_between,
    has_unanswered,
    require_paired,
    settle_unanswered,
)
from greenroom.agents.middleware.base import AgentSetup, Middleware, ModelRequest
from greenroom.agents.misses import MAX_MISSES, require_progress
from greenroom.agents.output import OutputTool
from greenroom.agents.transfer import ActionTool, ConversationTool, transfer_in
from greenroom.components.models.base import ChatModel
from greenroom.components.models.step import Ask, calls_set_off, model_step
from greenroom.components.tools.base import overriding, require_returned
from greenroom.compose.run.scheduler import END, START, Arrivals, Node, Plan, Schedule
from greenroom.compose.tools.node import ToolsNode, own_text
from greenroom.context import Context
from greenroom.core.addresses import is_within, segment
from greenroom.core.codec import MESSAGES, PLAIN, Codec, explain
from greenroom.core.frame import Frame
from greenroom.core.journal.inbox import STEERING, SafePoint
from greenroom.core.journal.records import Action, Role, Started, requests_in
from greenroom.core.steps.step import Step
from greenroom.core.steps.waits import WaitService, receive_unread
from greenroom.core.streams import Pipe
from greenroom.schema.errors import ContextOverflow, LimitReached
from greenroom.schema.messages import Message, ToolSpec

# The edits to history that one model node can make, in their order.
_STEERING, _MIDDLEWARE, _REMINDER = (segment("history", number) for number in (1, 2, 3))
_REPORT = segment("history", 1)
# Calls are numbered from 1, so that of a tool with the same name is never at this address.
_ASK_AGAIN = segment("history", 0)
_NEWS, _BULLETIN, _OWED = (segment("history", number) for number in (-1, -2, -3))
_FIRST_OVERFLOW, _MAX_OVERFLOWS = segment("overflow", 1), 4
_CallModel = Callable[[ModelRequest], Awaitable[Message]]


class LoopSettings(Protocol):
    """An Agent, as its loop sees it."""

    name: str
    middleware: tuple[Middleware, ...]
    tools_node: ToolsNode
    output_tool: OutputTool[Any] | None
    reply_codec: Codec[Any]
    max_iterations: int
    takes_turn_back: bool

    @property
    def subagents(self) -> Sequence[object]: ...


@dataclass
class _Phase(Node):
    """A node of the loop."""

    work: Callable[[Frame], Awaitable[None]]
    following: Callable[[], Awaitable[str]]
    safe_point: SafePoint | None = None

    async def run(self, arrivals: Arrivals, frame: Frame, outlet: Pipe | None) -> None:
        await self.work(frame)

    async def route(self, output: Any, frame: Frame) -> Mapping[str, Any]:
        return {await self.following(): None}


class AgentLoop:
    """One invocation of an Agent. Each node changes the conversation only once nothing in it can pause."""

    def __init__(self, agent: LoopSettings, setup: AgentSetup, frame: Frame) -> None:
        self._agent, self._setup, self._frame = agent, setup, frame
        self.conversation = Conversation(setup.messages)
        self._model = self._bound(setup.model, [tool.spec for tool in setup.tools.values()])
        self._system = [Message.system(setup.instruction)] if setup.instruction else []
        middleware = [each.for_invocation(setup) for each in agent.middleware]
        self._editors = overriding(middleware, Middleware.before_model)
        self._shorteners = overriding(middleware, Middleware.on_overflow)
        self._wrappers = overriding(middleware, Middleware.wrap_model)
        self._reviewers = overriding(middleware, Middleware.after_model)
        self._output: tuple[Any] | None = None
        self._action: Action | None = None

    async def run(self) -> Any:
        nodes = {
            # START only routes, so its work is never called.
            START: _Phase(self._ask_model, _first),
            "model": _Phase(self._ask_model, self._following, "after_tools"),
            "tools": _Phase(self._run_tools, self._following, "after_model"),
            "transfer": _Phase(self._transfer, self._following, "after_tools"),
        }
        return await Schedule(Plan(nodes), self._frame, self.conversation).run(None, self._result)

    def with_outputs(self, frame: Frame) -> Frame:
        """Hooks, tools and other agents see the outputs of the agents that this one has transferred to."""
        outputs = self.conversation.outputs
        return frame._replace(outputs={**frame.outputs, **outputs}) if outputs else frame

    def _bound(self, model: ChatModel, tools: Sequence[ToolSpec]) -> ChatModel:
        bound = model.bind_tools(tools)
        return bound.bind_output(OutputTool.name) if self._agent.output_tool else bound

    async def _following(self) -> str:
        next_call = self.conversation.iterations + 1
        if self._output and await self._is_steered(self._frame.at(segment("model", next_call))):
            self._output = self._action = None
        if self._output:
            return END
        if self._agent.subagents and transfer_in(self.conversation.messages[-1], self._setup.tools):
            return "transfer"
        return "tools" if self.conversation.messages[-1].tool_calls else "model"

    async def _result(self, _: Arrivals) -> Any:
        assert self._output is not None
        Report(outputs=self.conversation.outputs, action=self._action).file(self._frame)
        return self._output[0]

    async def _ask_model(self, frame: Frame) -> None:
        conversation, frame = self.conversation, self.with_outputs(frame)
        if conversation.iterations >= self._agent.max_iterations:
            raise LimitReached(self._out_of_iterations())
        if conversation.iterations >= MAX_MISSES:
            require_progress(self._agent.name, conversation.messages, self._setup.tools)
        messages, steered = conversation.messages, conversation.steered
        if await self._is_steered(frame):
            before, messages = len(messages), await _edit(frame.at(_STEERING), messages, _add_steering, "steering")
            steered += len(messages) - before
        if (heard := conversation.heard) is not None:
            messages, heard = await self._with_news(frame, messages, heard)
        if self._editors and self._may_edit(frame, messages):
            messages = await _edit(frame.at(_MIDDLEWARE), messages, self._before_model)
        messages = await self._with_reply(frame, messages)
        reply = messages[-1]
        # After a pause, the provider goes on from where it stopped.
        if not reply.tool_calls and reply.finish_reason != "pause" and (fault := self._take_answer(messages)):
            messages = await _edit(frame.at(_REMINDER), messages, partial(_add_reminder, fault))
        conversation.messages, conversation.steered = messages, steered
        conversation.heard, conversation.is_owed = heard, False
        conversation.iterations += 1
        await self._hold_back(frame)

    async def _with_news(
        self, node: Frame, messages: list[Message], heard: list[str]
    ) -> tuple[list[Message], list[str]]:
        """The history with the endings of background tasks that are new to it, and all that it has then heard."""
        # A provider acts on an approval only while that ends the history.
        if calls_set_off(messages):
            return messages, heard
        work = partial(background.news, self._frame.address, heard, self.conversation.is_owed)
        if not (endings := await Step(node.at(_NEWS), "decision", PLAIN, work).perform()):
            return messages, heard
        add = partial(_add_message, background.bulletin(endings))
        return await _edit(node.at(_BULLETIN), messages, add), [*heard, *endings]

    async def _hold_back(self, node: Frame) -> None:
        """An output does not count while a background task is unaccounted for. The next model call waits for it."""
        if self._output and (heard := self.conversation.heard) is not None:
            work = partial(background.is_owed, self._frame.address, heard)
            if await Step(node.at(_OWED), "decision", PLAIN, work).perform():
                self._output, self._action, self.conversation.is_owed = None, None, True

    async def _with_reply(self, node: Frame, messages: list[Message]) -> list[Message]:
        """The history and the model's reply to it. A history that the model refuses as too long is shortened first."""
        place, overflows = node, 0
        while True:
            overflows += 1
            shortening = node.at(segment("overflow", overflows))
            # Once the history has been shortened, no resume may ask again with the long one.
            if shortening.latest and shortening.latest.phase == "done":
                overflow = ContextOverflow("")
            else:
                try:
                    return await self._reply_at(place, messages)
                except ContextOverflow as error:
                    if not self._shorteners or overflows > _MAX_OVERFLOWS:
                        raise
                    overflow, refused = error, requests_in(place.latest.body) if place.latest else ()
                    overflow.window = error.window or min(
                        (each.window for each in refused if each.window), default=None
                    )
            messages = await _edit(shortening, messages, partial(self._on_overflow, overflow))
            place = node.at(segment("model", overflows + 1))

    async def _reply_at(self, place: Frame, messages: list[Message]) -> list[Message]:
        unanswered = not self.conversation.iterations and has_unanswered(messages)
        hooked = partial(self._around, messages) if self._wrappers or self._reviewers else None
        around = partial(self._around_unanswered, messages) if unanswered else hooked
        step = model_step(place, self._model, [*self._system, *messages], Started(role="reply"), around)
        reply = await step.perform()
        return [*(settle_unanswered(messages, reply) if unanswered else messages), reply]

    async def _on_overflow(
        self, error: ContextOverflow, messages: Sequence[Message], frame: Frame
    ) -> Sequence[Message]:
        for middleware in self._shorteners:
            if (edited := await middleware.on_overflow(tuple(messages), error, Context(frame))) is not None:
                require_paired(edited, f"{type(middleware).__name__}.on_overflow")
                return edited
        raise error

    async def _run_tools(self, frame: Frame) -> None:
        frame, said, tools = self.with_outputs(frame), self.conversation.messages, self._setup.tools
        for call in said[-1].tool_calls:
            if isinstance(tool := tools.get(call.name), ConversationTool):
                tools = tools | {call.name: tool.within(said)}
        results = await self._agent.tools_node.answer(frame, self.conversation.messages[-1], tools)
        for call in said[-1].tool_calls if self.conversation.heard is None else ():
            if isinstance(tool := tools.get(call.name), background.BackgroundTool) and tool.goes_on(call):
                self.conversation.heard = []
        direct = [
            (tool, own_text(each))
            for each in results.tool_results
            if (tool := tools.get(each.name)) and tool.options.return_direct and not each.is_error
        ]
        # To take one of several would drop the others.
        is_ambiguous = len({text for _, text in direct}) > 1
        if any(isinstance(tool, OutputTool) for tool, _ in direct):
            # The model wrote its answer before it knew how the other calls would go.
            others = (each for each in results.tool_results if not isinstance(tools.get(each.name), OutputTool))
            if is_ambiguous or any(each.is_error or each.approval == "edited" for each in others):
                messages = [*self.conversation.messages, results]
                self.conversation.messages = await _edit(frame.at(_ASK_AGAIN), messages, _ask_again)
                return
        self.conversation.messages.append(results)
        for tool, text in () if is_ambiguous else direct:
            if self._finish(text) and isinstance(tool, ActionTool):
                self._action = tool.action
        await self._hold_back(frame)

    async def _transfer(self, frame: Frame) -> None:
        """The other agent either sends the turn back with a report, or gives the output in this one's place."""
        agent, conversation, frame = self._agent, self.conversation, self.with_outputs(frame)
        target = transfer_in(conversation.messages[-1], self._setup.tools)
        if target is None:
            raise frame.misfit("the agent that was transferred to no longer exists")
        report = await target.take_turn(
            attributed(agent.name, conversation.messages), frame.at(segment(target.agent.name)), "transfer"
        )
        comes_back = report.action == "back" or (agent.takes_turn_back and not report.action)
        output = None if comes_back else (report.output_as(agent.reply_codec, agent.name),)

        async def add_report(messages: Sequence[Message], _: Frame) -> Sequence[Message]:
            return [*messages, *(report.messages() if comes_back else [Message.assistant(as_text(report.output))])]

        conversation.messages = await _edit(frame.at(_REPORT), conversation.messages, add_report)
        conversation.outputs |= report.outputs
        self._output, self._action = output, None if comes_back else report.action

    def _take_answer(self, messages: Sequence[Message]) -> str:
        """Finish with the last reply as the output, or return what is wrong with it."""
        if (output_tool := self._agent.output_tool) is None:
            paused = [*takewhile(lambda message: message.finish_reason == "pause", islice(reversed(messages), 1, None))]
            self._output = ("".join(message.text for message in [*reversed(paused), messages[-1]]),)
            return ""
        try:
            self._output = (output_tool.parse_reply(messages[-1]),)
        except ValidationError as error:
            return explain(error)
        return ""

    def _finish(self, text: str) -> bool:
        output_tool = self._agent.output_tool
        with suppress(ValidationError):
            self._output = (output_tool.parse(text) if output_tool else text,)
        return self._output is not None

    async def _is_steered(self, node: Frame) -> bool:
        """Messages sent to a session or a child are taken in by its root, at a model node that has not yet begun."""
        run = node.env.run
        if not self._frame.is_root:
            return False
        # A fork has this record, though nothing was sent to it.
        if node.at(_STEERING).latest:
            return True
        if not (run.session or run.parent) or any(is_within(each, node.address) for each in node.scope.records.latest):
            return False
        # A provider acts on an approval only while that ends the history.
        if calls_set_off(self.conversation.messages):
            return False
        return await node.env.journal.request(WaitService.has_unread, STEERING)

    def _may_edit(self, node: Frame, messages: Sequence[Message]) -> bool:
        """Once a reply or a shortening rests on the history, it is too late to ask the middleware."""
        if node.at(_MIDDLEWARE).latest:
            return True
        is_settled = (last := node.latest) and (last.phase in ("done", "paused") or node.at(_FIRST_OVERFLOW).latest)
        return not is_settled and any(each.would_edit_history(messages) for each in self._editors)

    async def _before_model(self, messages: Sequence[Message], frame: Frame) -> Sequence[Message]:
        for middleware in self._editors:
            if (edited := await middleware.before_model(tuple(messages), Context(frame))) is not None:
                require_paired(edited, f"{type(middleware).__name__}.before_model")
                messages = edited
        return messages

    async def _around_unanswered(self, messages: Sequence[Message], ask: Ask, frame: Frame) -> Message:
        return await ask_past_unanswered(messages, lambda history: self._around(history, ask, frame))

    async def _around(self, messages: Sequence[Message], ask: Ask, frame: Frame) -> Message:
        ctx, setup = Context(frame), self._setup
        call: _CallModel = partial(self._send, ask)
        for wrapper in reversed(self._wrappers):
            call = partial(_wrapped, wrapper, call, ctx)
        left = self._agent.max_iterations - self.conversation.iterations
        reply = await call(ModelRequest(setup.model, setup.instruction, tuple(messages), self._model.tools, left))
        for middleware in self._reviewers:
            changed = await middleware.after_model(reply, ctx)
            require_returned(middleware, "after_model", changed, Message | None, "a Message or None")
            reply = changed or reply
        return reply

    async def _send(self, ask: Ask, request: ModelRequest) -> Message:
        same = request.instruction == self._setup.instruction
        system = self._system if same else [Message.system(request.instruction)] if request.instruction else []
        is_bound = request.model is self._setup.model and request.tools is self._model.tools
        model = self._model if is_bound else self._bound(request.model, request.tools)
        return await ask(model, [*system, *request.messages])

    def _out_of_iterations(self) -> str:
        messages = self.conversation.messages
        said = next((each.text for each in reversed(messages) if each.role == "assistant" and each.text), "")
        results = " ".join(result.text for result in messages[-1].tool_results)
        return " ".join(
            [
                f"Agent {self._agent.name!r} made {self.conversation.iterations} model calls",
                "without finishing (max_iterations).",
                *([f"It last said: {said[:1000]}"] if said else []),
                *([f"Its last results: {results[:1000]}"] if results else []),
            ]
        )


async def _wrapped(wrapper: Middleware, call_next: _CallModel, ctx: Context, request: ModelRequest) -> Message:
    reply = await wrapper.wrap_model(request, call_next, ctx)
    require_returned(wrapper, "wrap_model", reply, Message, "the reply, a Message")
    return reply


async def _first() -> str:
    return "model"


async def _add_steering(messages: Sequence[Message], frame: Frame) -> Sequence[Message]:
    return [*messages, *MESSAGES.load(await receive_unread(frame, STEERING))]


async def _add_reminder(fault: str, messages: Sequence[Message], _: Frame) -> Sequence[Message]:
    how = f"Give your answer by calling the tool {OutputTool.name}, or, if you lack that tool, as JSON alone."
    return [*messages, Message.user(f"{how} Your reply was not taken: {fault}")]


async def _add_message(text: str, messages: Sequence[Message], _: Frame) -> Sequence[Message]:
    return [*messages, Message.user(text)]


async def _ask_again(messages: Sequence[Message], _: Frame) -> Sequence[Message]:
    text = "Your answer was not taken, because of another call in that reply. Read the results, then give one answer."
    return [*messages, Message.user(text)]


async def _edit(
    frame: Frame,
    messages: Sequence[Message],
    change: Callable[[Sequence[Message], Frame], Awaitable[Sequence[Message]]],
    role: Role = "edit",
) -> list[Message]:
    """Change history on the record, so that replays and the session have what the model saw."""

    async def work(inside: Frame) -> Edit:
        return edit_between(messages, inside.env.recorder.redactor.messages(await change(messages, inside)))

    return apply_edit(messages, await Step(frame, "decision", EDIT, work, intent=Started(role=role)).perform())

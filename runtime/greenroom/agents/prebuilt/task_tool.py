"""One tool that hands work to any of several agents, and those that direct the work left in the background."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from greenroom.agents.agent_tool import AgentTool
from greenroom.agents.background import BackgroundTool, task_name, tasks_of
from greenroom.agents.base import AgentInput, BaseAgent
from greenroom.components.tools.base import InlineTool, Tool, ToolError
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.codec import MESSAGES, PLAIN, unpack
from greenroom.core.frame import Frame
from greenroom.core.placement import Definition
from greenroom.core.steps import children
from greenroom.core.steps.children import ENDED, ChildService, ChildState
from greenroom.core.steps.step import Step
from greenroom.schema.errors import Conflict, DefinitionError
from greenroom.schema.messages import Message, ToolCall

_DESCRIPTION = """\
Hand a self-contained piece of work to an agent, and get its final answer. The agent sees none of this \
conversation, only your request. Calls that you make in one reply run in parallel. The agents:"""
_REQUEST = "The goal, the facts and file paths that it needs, and what to send back."
_BACKGROUND = "Return at once with the task's name, so that you can work on. You are told its answer when it ends."
_TEXT = {"type": "string", "minLength": 1}


def _schema(properties: Mapping[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}


class TaskTool(BackgroundTool):
    """Several AgentTools under one name. The first takes the calls that name no agent."""

    name = "task"
    always_counted = True

    def __init__(self, agents: Sequence[BaseAgent[Any]]) -> None:
        self._tools: dict[str, AgentTool] = {}
        for agent in agents:
            if not isinstance(agent, BaseAgent):
                raise DefinitionError(f"subagents is a list of agents, and this is a {type(agent).__name__}.")
            if agent.name in self._tools:
                raise DefinitionError(f"Two sub-agents are called {agent.name!r}. Rename one.")
            self._tools[agent.name] = cast(AgentTool, agent.as_tool())
        self._agents, self._default = {agent.name: agent for agent in agents}, agents[0].name
        roster = (f"- {agent.name}: {agent.description}".removesuffix(": ") for agent in agents)
        self.description = "\n".join([_DESCRIPTION, *roster])
        properties = {
            "agent": {"type": "string", "enum": list(self._tools), "default": self._default},
            "request": _TEXT | {"description": _REQUEST},
            "background": {"type": "boolean", "default": False, "description": _BACKGROUND},
        }
        self.parameters = _schema(properties, "request")

    def parts(self) -> Iterable[Definition]:
        return self._agents.values()

    def companions(self) -> list[Tool]:
        return [_List(), _Wait(), _Message(), _Continue(self._agents), _Cancel()]

    def goes_on(self, call: ToolCall) -> bool:
        return "background" in call.arguments

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        name = arguments.get("agent", self._default)
        if arguments.get("background"):
            return await _start(self._agents[name], [Message.user(arguments["request"])], ctx.frame)
        return await self._tools[name].delegate(arguments, ctx.frame.at(segment(name, 1)))


async def _start(agent: BaseAgent[Any], messages: AgentInput, call: Frame) -> str:
    place = call.at(segment(agent.name))
    await Step(place, "decision", PLAIN, partial(children.start, definition=agent, input=messages)).perform()
    return f"Task {task_name(place.address)} has started."


async def _tasks(call: Frame, *names: str) -> dict[str, ChildState]:
    """The calling agent's tasks of these names, or all of them."""
    tasks = await tasks_of(call.address.rsplit("/", 2)[0], call)
    if unknown := [name for name in names if name not in tasks]:
        raise ToolError(f"There is no task {unknown[0]!r}. Your tasks in this turn: {', '.join(tasks) or 'none'}.")
    return {name: tasks[name] for name in names} or tasks


class _List(InlineTool):
    name = "task_list"
    description = "List your background tasks, and how each stands. One that is paused waits for a person."

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        lines = [f"{name}: {task.status}" for name, task in (await _tasks(ctx.frame)).items()]
        return "\n".join(lines) or "You have no background tasks."


class _Wait(InlineTool):
    name = "task_wait"
    description = "Wait until these background tasks have ended, or all of them if you name none."
    parameters = _schema(
        {
            "tasks": {"type": "array", "items": {"type": "string"}},
            "first": {"type": "boolean", "default": False, "description": "Wait only for the first to end."},
        }
    )

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        names, frame = arguments.get("tasks", ()), ctx.frame
        tasks = await _tasks(frame, *names)
        if arguments.get("first"):
            # Without names, it is the next to end that is meant. That is recorded, since it changes while this waits.
            async def choose(_: Frame) -> list[str]:
                return [each.tag for each in tasks.values() if names or each.status not in ENDED]

            tags = await Step(frame.at("tasks"), "decision", PLAIN, choose).perform()
            groups = [tags] if tags else []
        else:
            groups = [[each.tag] for each in tasks.values()]
        for tags in groups:
            await children.wait_for_any(frame, tags)
        return "The wait is over. Any answers that you have not yet had come next."


class _Message(InlineTool):
    name = "task_message"
    description = "Send a message to a background task that has not ended, to redirect it or to tell it more."
    parameters = _schema({"task": _TEXT, "message": _TEXT}, "task", "message")

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        (task,) = (await _tasks(ctx.frame, name := arguments["task"])).values()
        try:
            await children.steer(ctx.frame, task.tag, arguments["message"])
        except Conflict:
            raise ToolError(f"Task {name} has ended. Use task_continue to give it more work.") from None
        return f"Task {name} will read that before its next step."


class _Continue(BackgroundTool):
    name = "task_continue"
    description = "Give more work to a background task that has ended. A new task starts, with all that it knew."
    parameters = _schema({"task": _TEXT, "request": _TEXT}, "task", "request")
    always_counted = True

    def __init__(self, agents: Mapping[str, BaseAgent[Any]]) -> None:
        self._agents = agents

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        (task,) = (await _tasks(ctx.frame, name := arguments["task"])).values()
        if task.status not in ENDED:
            raise ToolError(f"Task {name} has not ended. Use task_message, or wait for it first.")
        earlier = MESSAGES.load(unpack(await children.request(ctx.frame, ChildService.conversation, task.tag)))
        return await _start(self._agents[task.name], [*earlier, Message.user(arguments["request"])], ctx.frame)


class _Cancel(InlineTool):
    name = "task_cancel"
    description = "Stop a background task that you no longer need."
    parameters = _schema({"task": _TEXT}, "task")

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        (task,) = (await _tasks(ctx.frame, name := arguments["task"])).values()
        await children.request(ctx.frame, ChildService.cancel, task.tag, "You cancelled it.")
        return f"Task {name} has ended."

"""One tool that hands work to any of several agents."""

from collections.abc import Iterable, Sequence
from typing import Any

from greenroom.agents.base import BaseAgent
from greenroom.components.tools.base import Tool
from greenroom.context import Context
from greenroom.core.placement import Definition
from greenroom.core.steps.step import Effect
from greenroom.schema.errors import DefinitionError

_DESCRIPTION = """\
Hand a self-contained piece of work to an agent, and get its final answer. The agent sees none of this \
conversation, only your request. Calls that you make in one reply run in parallel. The agents:"""
_REQUEST = "The goal, the facts and file paths that it needs, and what to send back."


class TaskTool(Tool):
    """The first agent takes the calls that name none. A call is no effect itself: the agent's steps are."""

    name = "task"

    def __init__(self, agents: Sequence[BaseAgent[Any]]) -> None:
        self._agents: dict[str, BaseAgent[Any]] = {}
        for agent in agents:
            if not isinstance(agent, BaseAgent):
                raise DefinitionError(f"subagents is a list of agents, and this is a {type(agent).__name__}.")
            if agent.name in self._agents:
                raise DefinitionError(f"Two sub-agents are called {agent.name!r}. Rename one.")
            self._agents[agent.name] = agent
        self._default = agents[0].name
        roster = (f"- {agent.name}: {agent.description}".removesuffix(": ") for agent in agents)
        self.description = "\n".join([_DESCRIPTION, *roster])
        self.parameters = {
            "type": "object",
            "properties": {
                "agent": {"type": "string", "enum": list(self._agents), "default": self._default},
                "request": {"type": "string", "minLength": 1, "description": _REQUEST},
            },
            "required": ["request"],
            "additionalProperties": False,
        }

    @property
    def effect(self) -> Effect:
        return "none"

    def parts(self) -> Iterable[Definition]:
        return self._agents.values()

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        return await self._agents[arguments.get("agent", self._default)].invoke(arguments["request"])

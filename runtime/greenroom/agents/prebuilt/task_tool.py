"""One tool that hands work to any of several agents."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from greenroom.agents.agent_tool import AgentTool
from greenroom.agents.base import BaseAgent
from greenroom.components.tools.base import InlineTool
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.placement import Definition
from greenroom.schema.errors import DefinitionError

_DESCRIPTION = """\
Hand a self-contained piece of work to an agent, and get its final answer. The agent sees none of this \
conversation, only your request. Calls that you make in one reply run in parallel. The agents:"""
_REQUEST = "The goal, the facts and file paths that it needs, and what to send back."


class TaskTool(InlineTool):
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
        self._default = agents[0].name
        roster = (f"- {agent.name}: {agent.description}".removesuffix(": ") for agent in agents)
        self.description = "\n".join([_DESCRIPTION, *roster])
        self.parameters = {
            "type": "object",
            "properties": {
                "agent": {"type": "string", "enum": list(self._tools), "default": self._default},
                "request": {"type": "string", "minLength": 1, "description": _REQUEST},
            },
            "required": ["request"],
            "additionalProperties": False,
        }

    def parts(self) -> Iterable[Definition]:
        return [tool.runnable for tool in self._tools.values()]

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        name = arguments.get("agent", self._default)
        return await self._tools[name].delegate(arguments, ctx.frame.at(segment(name, 1)))

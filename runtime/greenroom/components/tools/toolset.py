"""A set of tools, by the names that a model sees."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from greenroom.components.tools.base import Tool
from greenroom.components.tools.function import FunctionTool
from greenroom.context import Context
from greenroom.core.placement import Definition, Placement
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import ToolSpec


class Toolset(Definition, ABC):
    """An item of `tools=` whose tools are known only at run time. Its `name` must be unique there."""

    @abstractmethod
    async def list_tools(self, ctx: Context) -> Sequence[ToolSpec | str]:
        """The tools, and any text to add to the agent's instruction.

        It runs on the ToolsNode's actor, once an invocation. The result is stored, so it must hold no secret.
        """

    @abstractmethod
    def tool(self, spec: ToolSpec) -> Tool | None:
        """Make a listed tool, in any actor and without I/O. None withholds it."""

    def placement(self, shared: Placement) -> Placement:
        """Where the listing runs, given the pool of its ToolsNode."""
        return shared


ToolLike = Tool | Toolset | Callable[..., Any]


def split_tools(items: Iterable[ToolLike], owner: str) -> tuple[dict[str, Tool], dict[str, Toolset]]:
    tools, toolsets = [], dict[str, Toolset]()
    for each in items:
        if not isinstance(each, Toolset):
            tools.append(each)
        elif toolsets.setdefault(each.name, each) is not each:
            raise DefinitionError(f"{owner!r} has two toolsets named {each.name!r}. Give one another name.")
    return index_tools(tools, owner), toolsets


def index_tools(tools: Iterable[ToolLike], owner: str) -> dict[str, Tool]:
    indexed: dict[str, Tool] = {}
    for each in tools:
        if not isinstance(each, Tool) and not callable(each):
            mend = "Add .as_tool() to it." if hasattr(each, "as_tool") else "Pass functions or tools."
            raise DefinitionError(f"{owner!r} has a {type(each).__name__} among its tools. {mend}")
        tool = each if isinstance(each, Tool) else FunctionTool(each)
        if isinstance(tool, FunctionTool) and tool.is_unbound:
            raise DefinitionError(f"The tool {tool.name!r} of {owner!r} is a method. Take it from an instance.")
        if other := indexed.get(tool.spec.name):
            listed = tool.origin or other.origin
            mend = f"Give the toolset {listed[0]!r} a prefix=." if listed else "Give one another name=."
            raise DefinitionError(
                f"{owner!r} has two tools that a model would know as {tool.spec.name!r} "
                f"({other.name!r} and {tool.name!r}). {mend}"
            )
        indexed[tool.spec.name] = tool
    return indexed

"""A set of tools, by the names that a model sees."""

from collections.abc import Callable, Iterable
from typing import Any

from greenroom.components.tools.base import Tool
from greenroom.components.tools.function import FunctionTool
from greenroom.schema.errors import DefinitionError

ToolLike = Tool | Callable[..., Any]


def index_tools(tools: Iterable[ToolLike], owner: str) -> dict[str, Tool]:
    indexed: dict[str, Tool] = {}
    for each in tools:
        if not isinstance(each, Tool) and not callable(each):
            mend = "Add .as_tool() to it." if hasattr(each, "as_tool") else "Pass functions or tools."
            raise DefinitionError(f"{owner!r} has a {type(each).__name__} among its tools. {mend}")
        tool = each if isinstance(each, Tool) else FunctionTool(each)
        if other := indexed.get(tool.spec.name):
            raise DefinitionError(
                f"{owner!r} has two tools that a model would know as {tool.spec.name!r} "
                f"({other.name!r} and {tool.name!r}). Give one another name=."
            )
        indexed[tool.spec.name] = tool
    return indexed

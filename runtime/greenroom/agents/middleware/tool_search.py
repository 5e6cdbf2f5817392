"""Keeping a large set of tools out of the prompt until the model looks for them."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from greenroom.agents.middleware.base import Middleware, ModelRequest
from greenroom.components.tools.function import FunctionTool
from greenroom.components.tools.toolset import ToolLike, index_tools
from greenroom.context import Context
from greenroom.core.options import require_whole
from greenroom.schema.messages import Message, ToolSpec

_FOUND = "You can now call: "
_WORD = re.compile(r"[^\W_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


class ToolSearch(Middleware):
    """Adds `tools` to the agent, but shows the model only those that its history has found or used."""

    def __init__(self, tools: Sequence[ToolLike], *, limit: int = 5) -> None:
        require_whole("limit of ToolSearch", limit, 1)
        hidden = index_tools(tools, "ToolSearch")
        self.limit = limit
        self._specs = {name: tool.spec for name, tool in hidden.items()}
        self.tools = [FunctionTool(self.search_tools, idempotent=True), *hidden.values()]

    async def search_tools(self, query: str) -> str:
        """Find more tools. You have many that are not listed, so search before you decide that you cannot act.

        Args:
            query: A few words for what you need to do, or exact tool names.
        """
        found = [name for name in dict.fromkeys(re.split(r"[\s,]+", query)) if name in self._specs]
        words = _words(query)
        scores = {name: _score(words, spec) for name, spec in self._specs.items() if name not in found}
        ranked = sorted(filter(scores.__getitem__, scores), key=scores.__getitem__, reverse=True)
        found += ranked[: max(self.limit - len(found), 0)]
        if not found:
            return f"None of the {len(self._specs)} tools matches. Try other words."
        return _FOUND + ", ".join(found)

    async def wrap_model(
        self, request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]], ctx: Context
    ) -> Message:
        hidden = set(self._specs)
        for message in request.messages:
            for result in message.tool_results:
                hidden.discard(result.name)
                if result.name == "search_tools" and result.text.startswith(_FOUND):
                    hidden.difference_update(re.split(r"[\s,]+", result.text.removeprefix(_FOUND)))
        return await call_next(replace(request, tools=[spec for spec in request.tools if spec.name not in hidden]))


def _words(text: str) -> set[str]:
    words = _WORD.findall(_CAMEL_HUMP.sub(" ", text).casefold())
    return {word.removesuffix("s") if len(word) > 3 else word for word in words}


def _score(words: set[str], spec: ToolSpec) -> int:
    partly = sum(len(word) > 2 and word in spec.name.casefold() for word in words)
    return 5 * len(words & _words(spec.name)) + 3 * partly + 2 * len(words & _words(spec.description))

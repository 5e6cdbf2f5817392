"""Making room by moving old tool results to files, which loses less than a summary and needs no model."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

from greenroom.agents.middleware.base import AgentSetup, Middleware
from greenroom.agents.middleware.offload import require_readable, save_result
from greenroom.agents.middleware.sizes import request_tokens, tokens_in
from greenroom.context import Context
from greenroom.core.options import require_whole
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message, Text, ToolResult

# Shares of the window. Summarize waits for 0.7.
_TRIGGER, _RECENT, _WORTHWHILE = 0.5, 0.15, 0.1
# A smaller result is hardly longer than the note that would replace it.
_SMALLEST_TOKENS = 80
# These results guide the model, or decide which tools it is offered.
_KEPT = ("load_skill", "search_tools")


class ClearResults(Middleware):
    """Middleware that replaces old tool results with the paths of copies, once history fills half the window.

    It clears many at a time, so that a provider's cache holds in between. Results of the tools in `keep` stay.
    """

    # An invocation's instruction, and the tokens that its prompts may take.
    _system: Message
    _room: int

    def __init__(self, *, context_tokens: int = 128_000, keep: Collection[str] = ()) -> None:
        require_whole("context_tokens of ClearResults", context_tokens, 1000)
        if isinstance(keep, str) or not all(isinstance(each, str) for each in keep):
            raise DefinitionError('keep is a list of the names of tools: ClearResults(keep=["get_policy"]).')
        self._context_tokens, self._keep = context_tokens, {*_KEPT, *keep}

    def check(self, middleware: Sequence[Middleware], tools: Collection[str]) -> None:
        require_readable(self, middleware, tools)

    def for_invocation(self, setup: AgentSetup) -> Self:
        own, window = copy(self), self._context_tokens
        own._system = Message.system(setup.instruction)
        own._room = max(window - (setup.model.max_tokens or 0), window // 4)
        return own

    def would_edit_history(self, messages: Sequence[Message]) -> bool:
        return request_tokens([self._system, *messages]) > self._room * _TRIGGER

    async def before_model(self, messages: Sequence[Message], ctx: Context) -> Sequence[Message] | None:
        if not ClearResults.would_edit_history(self, messages):
            return None
        # The model has yet to read whatever follows its last reply.
        last_reply = max((at for at, each in enumerate(messages) if each.role == "assistant"), default=0)
        cut, recent = last_reply, tokens_in(messages[last_reply:])
        while cut and (recent := recent + tokens_in([messages[cut - 1]])) <= self._room * _RECENT:
            cut -= 1
        old = [result for message in messages[:cut] for result in message.tool_results]
        if sum(map(self._gain, old)) < self._room * _WORTHWHILE:
            return None
        edited = list(messages)
        for at, message in enumerate(messages[:cut]):
            if any(map(self._gain, message.tool_results)):
                results = [await self._cleared(each, ctx) for each in message.tool_results]
                if results == message.tool_results:
                    # The workspace is full, so the rest is left to a summary.
                    break
                edited[at] = replace(message, content=tuple(results))
                # The provider's count is of the longer history, and would set off a summary.
                edited[last_reply] = replace(messages[last_reply], usage=None)
        return edited

    def _gain(self, result: ToolResult) -> int:
        """About how many tokens clearing it would free."""
        if result.name in self._keep or result.approval == "edited":
            return 0
        # Media cannot be saved, but what was read from a file can be read again.
        cleared = result if result.name == "read_file" else replace(result, content=(Text(result.text),))
        return max(tokens_in([Message.tool(cleared)]) - _SMALLEST_TOKENS, 0)

    async def _cleared(self, result: ToolResult, ctx: Context) -> ToolResult:
        if not self._gain(result):
            return result
        media = [block for block in result.content if not isinstance(block, Text)]
        if media and result.name == "read_file":
            return replace(result, content=(Text("[Cleared to make room. Read the file again if you need it.]"),))
        if (path := await save_result(result.text, ctx)) is None:
            return result
        return replace(
            result, content=(Text(f"[Cleared to make room. It is in {path}: use read_file or grep.]"), *media)
        )

"""Moving large tool results out of the model's context and into files."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from greenroom.agents.middleware.base import Middleware
from greenroom.agents.middleware.sizes import BYTES_PER_TOKEN, bytes_in, head_and_tail
from greenroom.agents.middleware.summarize import Summarize
from greenroom.context import Context
from greenroom.core.addresses import digest
from greenroom.core.options import require_whole
from greenroom.schema.errors import DefinitionError, FileError
from greenroom.schema.messages import IdentityCache, Message, Text, ToolResult

_PREVIEW_BYTES = 2000
_SMALLEST_PREVIEW = 200


class OffloadResults(Middleware):
    """No result shows more than `result_tokens`, and those of one reply no more than `reply_tokens` together."""

    def __init__(self, *, result_tokens: int = 10_000, reply_tokens: int = 25_000) -> None:
        require_whole("result_tokens of OffloadResults", result_tokens, 100)
        require_whole("reply_tokens of OffloadResults", reply_tokens, 100)
        self._each, self._total = result_tokens * BYTES_PER_TOKEN, reply_tokens * BYTES_PER_TOKEN

    def check(self, middleware: Sequence[Middleware], tools: Collection[str]) -> None:
        require_readable(self, middleware, tools)

    def would_edit_history(self, messages: Sequence[Message]) -> bool:
        return max(_result_bytes.map(messages), default=0) > min(self._each, self._total)

    # Not wrap_tool: only here are siblings seen together, and a result that is the agent's output stays whole.
    async def before_model(self, messages: Sequence[Message], ctx: Context) -> Sequence[Message] | None:
        if not OffloadResults.would_edit_history(self, messages):
            return None
        fitted = [await self._fit(each, ctx) if each.role == "tool" else each for each in messages]
        return fitted if any(new is not old for new, old in zip(fitted, messages, strict=True)) else None

    async def _fit(self, message: Message, ctx: Context) -> Message:
        results = message.tool_results
        sizes = [bytes_in(result.text) for result in results]
        share = min(self._each, _fair_share(sizes, self._total))
        if max(sizes, default=0) <= share:
            return message
        if share < _SMALLEST_PREVIEW:
            return replace(message, content=await _move_together(results, ctx))
        fitted = [
            await _move(result, share, ctx) if size > share else result
            for result, size in zip(results, sizes, strict=True)
        ]
        return replace(message, content=tuple(fitted))


@IdentityCache
def _result_bytes(message: Message) -> int:
    return sum(bytes_in(result.text) for result in message.tool_results)


def require_readable(mover: Middleware, middleware: Sequence[Middleware], tools: Collection[str]) -> None:
    """Refuse an agent in which the results that `mover` saves could not be read, or would be summarised first."""
    name = type(mover).__name__
    if "read_file" not in tools:
        raise DefinitionError(f"{name} leaves files for read_file. Add FileTools() to the middleware.")
    if any(isinstance(each, Summarize) for each in middleware[: middleware.index(mover)]):
        raise DefinitionError(f"Put {name} before Summarize, or results are summarised, not saved.")


def _fair_share(sizes: Sequence[int], room: int) -> int:
    """The most that any one may take, when the small ones stay whole."""
    total = room
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return share
        room -= size
    return total


async def _move(result: ToolResult, share: int, ctx: Context) -> ToolResult:
    text = result.text
    if result.name == "read_file":
        # A copy would only be read, and moved, again.
        return _saying(result, head_and_tail(text, share, "\n[Cut to fit. Read fewer lines at a time.]\n"))
    gap = f"\n[Cut to fit. All {len(text):,} characters {await _save(text, ctx)}.]\n"
    return _saying(result, head_and_tail(text, min(share, _PREVIEW_BYTES), gap))


async def _move_together(results: Sequence[ToolResult], ctx: Context) -> tuple[ToolResult, ...]:
    """With so many results, even a path for each would not fit."""
    where = await _save("\n".join(f"## {each.name} {each.call_id}\n{each.text}" for each in results), ctx)
    note = f"[All {len(results)} results of these calls, each under its call id, {where}.]"
    return *(_saying(result, "") for result in results[:-1]), _saying(results[-1], note)


async def _save(text: str, ctx: Context) -> str:
    """Says where the text went. To fail here would fail every later turn of the session too."""
    if path := await save_result(text, ctx):
        return f"are in {path}: use read_file or grep"
    return "could not be saved, as the workspace has no room for them"


async def save_result(text: str, ctx: Context) -> str | None:
    """The path of the copy, or None if the workspace has no room."""
    path = f"results/{digest(text, size=8).hex()}.txt"
    try:
        await ctx.files.write(path, text)
    except FileError:
        return None
    return path


def _saying(result: ToolResult, text: str) -> ToolResult:
    return replace(result, content=(Text(text), *(block for block in result.content if not isinstance(block, Text))))

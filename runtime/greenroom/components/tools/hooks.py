"""The hooks around a tool call. A ToolsNode takes these; an agent's middleware has them and more."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from greenroom.core.context import Context
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import ToolResult

Hooks = TypeVar("Hooks", bound="ToolHooks")


@dataclass(frozen=True, slots=True)
class ToolUse:
    id: str
    name: str
    arguments: dict[str, Any]


class ToolHooks:
    async def before_tool(self, call: ToolUse, ctx: Context) -> dict[str, Any] | None:
        """Return other arguments, or raise ToolError to block the call. Approval comes after this."""
        return None

    async def wrap_tool(
        self, call: ToolUse, call_next: Callable[[], Awaitable[ToolResult]], ctx: Context
    ) -> ToolResult:
        """Runs where the tool does, before its result is recorded. The arguments are final by now."""
        return await call_next()

    async def after_tool(self, call: ToolUse, result: ToolResult, ctx: Context) -> ToolResult | None:
        """Return another result to record. It also sees calls that failed, or were blocked or rejected."""
        return None


def overriding(hooks: Sequence[Hooks], method: Callable[..., Any]) -> list[Hooks]:
    """Those that have their own version of a hook. The others cost nothing."""
    return [each for each in hooks if getattr(type(each), method.__name__) is not method]


def require_returned(hooks: ToolHooks, hook: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise DefinitionError(f"{type(hooks).__name__}.{hook} returned {type(value).__name__}. Return {wanted}.")

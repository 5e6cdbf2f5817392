"""The middleware protocol."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from greenroom.components.models.base import ChatModel
from greenroom.components.tools.base import Tool, ToolHooks
from greenroom.components.tools.toolset import ToolLike, split_tools
from greenroom.context import Context
from greenroom.core.functions import layers_of
from greenroom.schema.errors import ContextOverflow, DefinitionError
from greenroom.schema.messages import Message, ToolSpec


@dataclass(slots=True)
class AgentSetup:
    """What one invocation works with. Tools, by name, can be removed here; `Middleware.tools` adds them."""

    instruction: str
    model: ChatModel
    tools: dict[str, Tool]
    messages: Sequence[Message]


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """Change it with `dataclasses.replace`. A change lasts for this request only."""

    model: ChatModel
    instruction: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    # How many replies `max_iterations` still allows, this one included.
    iterations_left: int = sys.maxsize


class Middleware(ToolHooks):
    """Override the hooks that you need. They run in the order of the agent's list, and the first wrapper is outermost.

    One instance serves every run, on several actors, so it keeps no state of its own.
    """

    tools: Sequence[ToolLike] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "would_edit_history" not in next(vars(each) for each in cls.__mro__ if vars(each).keys() & _EDITING):
            # It comes from further up than `before_model` does, and knows nothing of this class's edits.
            cls.would_edit_history = Middleware.would_edit_history  # type: ignore[method-assign]
        for name in dir(cls):
            if not name.startswith("_") and callable(method := getattr(cls, name, None)):
                _check_method(cls.__name__, name, method)

    def check(self, middleware: Sequence["Middleware"], tools: Collection[str]) -> None:
        """Raise DefinitionError if the agent being built, with this list and these fixed tools, cannot work."""

    def for_invocation(self, setup: AgentSetup) -> "Middleware":
        """Return what serves this invocation's model hooks, such as a copy that knows the final setup."""
        return self

    def screen(self, text: str) -> str:
        """Rewrite text before it is stored, shown or sent to a model, or raise to block it.

        It covers the whole tree, and runs in the caller too. It may be given its own output again.
        """
        return text

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        """Edit the setup. This runs again on every resume."""

    def would_edit_history(self, messages: Sequence[Message]) -> bool:
        """False if `before_model` would do nothing. When every middleware says so, no step is taken for the hook."""
        return True

    async def before_model(self, messages: Sequence[Message], ctx: Context) -> Sequence[Message] | None:
        """Return the history to keep from now on. The edit is recorded; messages that stay are the same objects."""
        return None

    async def wrap_model(
        self, request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]], ctx: Context
    ) -> Message:
        """`call_next` may be called again, or not at all."""
        return await call_next(request)

    async def on_overflow(
        self, messages: Sequence[Message], error: ContextOverflow, ctx: Context
    ) -> Sequence[Message] | None:
        """The model refused the request as too long. Return a shorter history to keep, and it is asked again."""
        return None

    async def after_model(self, reply: Message, ctx: Context) -> Message | None:
        """Return another reply to record in its place."""
        return None

    async def after_agent(self, output: Any, ctx: Context) -> Any:
        """Return another output, or None to keep this one."""
        return None

    async def on_error(self, error: Exception, ctx: Context) -> Any:
        """The agent is about to fail. Return an output to give instead, raise another error, or return None."""
        return None


def tools_of(middleware: Sequence[Middleware], agent: str) -> list[ToolLike]:
    """The tools that middleware add. Their names are fixed, so a clash is settled by leaving a middleware out."""
    added: list[ToolLike] = []
    owners: dict[str, str] = {}
    for each in middleware:
        kind = type(each).__name__
        tools, toolsets = split_tools(each.tools, kind)
        if shared := next((name for name in tools if name in owners), None):
            raise DefinitionError(
                f"Agent {agent!r} has two middleware that add the tool {shared!r} ({owners[shared]} and {kind}). "
                "Keep one that covers both uses, or give the other to a sub-agent."
            )
        owners |= dict.fromkeys(tools, kind)
        added += [*tools.values(), *toolsets.values()]
    return added


_HOOKS = [name for name, _ in inspect.getmembers(Middleware, inspect.iscoroutinefunction)]
_PLAIN_HOOKS = ("check", "for_invocation", "would_edit_history", "screen")
_EDITING = {"before_model", "would_edit_history"}


def _check_method(owner: str, name: str, method: Callable[..., Any]) -> None:
    """A guard that is never called looks just like one that lets everything through."""
    is_async = any(map(inspect.iscoroutinefunction, layers_of(method)))
    if name in _HOOKS:
        if not is_async:
            raise DefinitionError(f"{owner}.{name} is awaited. Write `async def {name}`.")
    elif name in _PLAIN_HOOKS:
        if is_async:
            raise DefinitionError(f"{owner}.{name} is not awaited. Write `def {name}`, without `async`.")
    elif name.startswith(("before_", "after_", "wrap_", "on_")) or get_close_matches(name, _HOOKS, cutoff=0.85):
        raise DefinitionError(
            f"{owner}.{name} would never be called. The hooks are {', '.join(_HOOKS)}. "
            "If it is a helper, start its name with an underscore."
        )

"""What every tool provides, and the hooks around its calls."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from greenroom.components.tools.results import as_json
from greenroom.context import Context
from greenroom.core.addresses import digest
from greenroom.core.functions import call_anywhere, signature_of, start
from greenroom.core.options import require_seconds, violation
from greenroom.core.placement import AnswerCheck, Definition, Placement
from greenroom.core.steps.step import Effect
from greenroom.schema.errors import DefinitionError, GreenroomError
from greenroom.schema.interrupts import StandingApproval
from greenroom.schema.messages import Audio, Content, File, Image, Text, ToolResult, ToolSpec

Approval = bool | Callable[..., bool | Awaitable[bool]]
_MAX_NAME = 64


class ToolError(GreenroomError, code="tool"):
    """Raise this in a tool to give the model just this message as an error result."""


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    approval: Approval = False
    approval_expires_in: float | None = None
    idempotent: bool = False
    timeout: float | None = None
    isolated: bool = False
    num_gpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    return_direct: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.approval, bool) or callable(self.approval)):
            raise DefinitionError("approval is True, False or a predicate over the tool's arguments.")
        if not isinstance(self.idempotent, bool):
            raise DefinitionError("idempotent is True or False.")
        require_seconds("A tool's timeout", self.timeout)
        require_seconds("approval_expires_in", self.approval_expires_in)


class Tool(Definition, ABC):
    """Something that a model can call. Subclass this if it is not a function. The runtime enforces its `options`."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = {"type": "object", "properties": {}}
    options = ToolOptions()
    # For a tool of a Toolset: what another actor needs to make it again.
    origin: tuple[str, ToolSpec] | None = None
    # A tool that stays with its caller counts towards no usage or limit, unless it says so.
    always_counted = False

    @abstractmethod
    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        """Return text, content blocks, or anything that can be written as JSON."""

    async def call(self, arguments: dict[str, Any], ctx: Context) -> Any:
        """How the runtime enters a tool: `run` sees only arguments that fit."""
        self.check(arguments)
        return await call_anywhere(self.run, arguments, ctx)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that `run` would act on, as JSON data, or raise ToolError."""
        if problem := violation(self.parameters, arguments):
            raise ToolError(f"Invalid arguments: {problem}")
        return arguments

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        """A predicate names the arguments that it wants, and gets the Context as `ctx`."""
        approval = self.options.approval
        if isinstance(approval, bool):
            return approval
        available = {"ctx": ctx, **arguments}
        wanted = signature_of(approval).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
            given = {name: value for name, value in available.items() if name in wanted or name in arguments}
        else:
            given = {name: available[name] for name in wanted if name in available}
        return bool(await start(partial(approval, **given)))

    @property
    def effect(self) -> Effect:
        return "idempotent" if self.options.idempotent else "once"

    def _is_async(self) -> bool:
        """Whether a call can be cancelled. A thread cannot."""
        return inspect.iscoroutinefunction(self.run)

    def placement(self, shared: Placement) -> Placement | None:
        """Where a call runs, given the pool of its ToolsNode. None keeps it with the caller."""
        options = self.options
        if options.isolated or options.num_gpus or options.resources or (options.timeout and not self._is_async()):
            resources = tuple(sorted(options.resources.items()))
            return Placement("isolated", self.name, shared.uid, None, options.num_gpus, resources)
        return replace(shared, role="timed", name=self.name) if options.timeout else shared

    def answer_checks(self) -> Iterable[AnswerCheck]:
        return [AnswerCheck("approval", self.name, lambda: self.parameters, self.check)]

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(legal_name(self.name), self.description, dict(self.parameters))


class InlineTool(Tool):
    """One of Greenroom's own, which has no effect and so runs where its caller does."""

    @property
    def effect(self) -> Effect:
        return "none"

    def placement(self, shared: Placement) -> Placement | None:
        return None


def legal_name(name: str) -> str:
    """The name that a model sees: at most 64 letters, digits, underscores and hyphens."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if len(legal) > _MAX_NAME or not name.isascii():
        return f"{legal[: _MAX_NAME - 9]}_{digest(name, size=4).hex()}"
    return legal


def as_content(result: Any) -> tuple[Content, ...]:
    """A tool's return value as a model reads it."""
    if isinstance(result, str):
        return (_text(result),)
    blocks = result if isinstance(result, list | tuple) else [result]
    if any(isinstance(block, Text | Image | Audio | File) for block in blocks):
        return tuple(
            part
            for block in blocks
            for part in ((block,) if isinstance(block, Text | Image | Audio | File) else as_content(block))
        )
    return (_text(as_json(result)),)


def _text(text: str) -> Text:
    """With an escape for each lone surrogate, which a file's name may hold and UTF-8 cannot."""
    return Text(text.encode(errors="backslashreplace").decode())


Hooks = TypeVar("Hooks", bound="ToolHooks")


@dataclass(frozen=True, slots=True)
class ToolUse:
    id: str
    name: str
    arguments: dict[str, Any]
    # The earlier answer that approved this call, if nobody was asked.
    standing: StandingApproval | None = None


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

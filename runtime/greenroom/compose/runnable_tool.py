"""Any Runnable as a tool."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from greenroom.components.tools.base import Approval, Tool, ToolOptions
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.core.attempts import run_watched
from greenroom.core.context import Context
from greenroom.core.options import require_known
from greenroom.core.placement import Definition
from greenroom.core.steps import Effect
from greenroom.core.watch import Watch

if TYPE_CHECKING:
    from greenroom.compose.runnable import Runnable


class AsToolOptions(TypedDict, total=False):
    name: str
    description: str
    approval: Approval
    return_direct: bool


class RunnableTool(Tool):
    """The call is no effect itself: the steps inside it are, each with its own record."""

    def __init__(
        self,
        runnable: "Runnable[Any, Any]",
        arguments: TypedArguments[Any] | None = None,
        **options: Unpack[AsToolOptions],
    ) -> None:
        require_known("as_tool()", options, AsToolOptions.__annotations__)
        self.runnable, self.name = runnable, options.get("name", runnable.name)
        self.description = options.get("description", runnable.description) or f"Hand a task to {runnable.name}."
        self.options = ToolOptions(
            approval=options.get("approval", False), return_direct=options.get("return_direct", False)
        )
        self.arguments = arguments or TypedArguments(runnable.request_codec, "input")
        self.parameters = self.arguments.schema

    @property
    def effect(self) -> Effect:
        return "none"

    def parts(self) -> Iterable[Definition]:
        return [self.runnable]

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self.arguments.parse(arguments)
        return arguments

    def request(self, arguments: dict[str, Any]) -> Any:
        return self.arguments.parse(arguments)

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        return await super().needs_approval(self.arguments.by_name(arguments), ctx)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        ctx.frame.state = None
        frame, request = ctx.frame, self.request(arguments)
        if not frame.callbacks:
            return await self.runnable.serve(request, frame)
        # The call and the invocation are one step, and callbacks see both.
        watch = Watch(frame, partial(self.runnable.subject, request))
        return await run_watched(frame, partial(self.runnable.serve, request), watch)

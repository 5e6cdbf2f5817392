"""Asking toolsets for their tools, on the actor that will run them."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from uuid import uuid4

from greenroom.components.tools.base import Tool
from greenroom.components.tools.toolset import Toolset
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import Codec, pack
from greenroom.core.frame import Frame
from greenroom.core.placement import Call, Definition, Placement
from greenroom.core.steps.parallel import together
from greenroom.core.steps.step import Remote, Step
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import ToolSpec


class ToolDiscovery(Definition):
    """The listing of a ToolsNode's toolsets. It is recorded, so a resumed run has the tools that it began with."""

    request_codec: Codec[str] = Codec(str)
    reply_codec: Codec[list[ToolSpec]] = Codec(list[ToolSpec])

    def __init__(self, shared: Placement, toolsets: Callable[[Frame], Awaitable[Mapping[str, Toolset]]]) -> None:
        self.name, self.uid, self._shared, self._toolsets = shared.name, uuid4().hex, shared, toolsets

    async def tools(self, frame: Frame, toolsets: Mapping[str, Toolset]) -> list[Tool]:
        # A scope of their own, because the invocation's snapshots leave its earlier records behind.
        place = frame.at("toolsets").enter(frame.scope.generation)
        await place.scope.load(frame.env.journal)
        listed = await together(place, [partial(self._tools_of, each, place) for each in toolsets.values()])
        return [tool for tools in listed for tool in tools]

    async def tool(self, frame: Frame, origin: tuple[str, ToolSpec]) -> Tool | None:
        """The tool that another actor made from a listing."""
        name, spec = origin
        toolset = (await self._toolsets(frame)).get(name)
        return toolset.tool(spec) if toolset else None

    def describe(self, request: str) -> StepInfo:
        return StepInfo(request, "Toolset", "step", None)

    async def serve(self, request: str, frame: Frame) -> list[ToolSpec]:
        if (toolset := (await self._toolsets(frame)).get(request)) is None:
            raise DefinitionError(f"The tools function of {self.name!r} must give {request!r} each time it is called.")
        return list(await toolset.list_tools(Context(frame)))

    async def _tools_of(self, toolset: Toolset, frame: Frame) -> list[Tool]:
        place = frame.at(segment(toolset.name))._replace(callbacks=())
        call, workers = (
            partial(Call, self.uid, toolset.placement(self._shared)),
            frame.env.journal.workers_for(self.uid),
        )
        remote = Remote(workers, partial(call, pack(toolset.name))) if workers else None
        step = Step(place, "step", self.reply_codec, partial(self.serve, toolset.name), remote=remote)
        tools = []
        for spec in await step.perform():
            if tool := toolset.tool(spec):
                tool.origin = toolset.name, spec
                tools.append(tool)
        return tools

"""Typed output, which a model gives by calling one more tool."""

from typing import Any, Generic, TypeVar

from greenroom.components.tools.base import InlineTool, ToolOptions
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.core.codec import Codec
from greenroom.core.context import Context

Out = TypeVar("Out")


class OutputTool(InlineTool, Generic[Out]):
    name = "final_answer"
    description = "Give your final answer. This ends your work."
    options = ToolOptions(return_direct=True)

    def __init__(self, codec: Codec[Out]) -> None:
        self._codec, self._arguments = codec, TypedArguments(codec, "answer")
        self.parameters = self._arguments.schema

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """`run` validates by the type, which accepts more than its schema does."""
        return arguments

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        output = self._arguments.parse(arguments, "answer")
        return self._codec.adapter.dump_json(output, by_alias=True, round_trip=True).decode()

    def parse(self, text: str) -> Out:
        """Read an answer from a tool's result, or from a reply that is JSON, fenced or not."""
        bare = text.strip().removeprefix("```json").strip("`")
        return self._codec.adapter.validate_json(bare)

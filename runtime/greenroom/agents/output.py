"""Typed output, which a model gives by calling one more tool."""

from typing import Any, Generic, TypeVar

from pydantic_core import to_json

from greenroom.components.tools.base import InlineTool, ToolOptions
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.context import Context
from greenroom.core.codec import Codec

Out = TypeVar("Out")


class OutputTool(InlineTool, Generic[Out]):
    name = "final_answer"
    description = "Give your final answer. This ends your work."
    options = ToolOptions(return_direct=True)

    def __init__(self, codec: Codec[Out]) -> None:
        self._codec, self._arguments = codec, TypedArguments(codec, "answer")
        self.parameters = self._arguments.schema

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """By the type, which accepts more than its schema does."""
        self._arguments.parse(arguments, "answer")
        return arguments

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        """The answer as it was given: what a type writes, it cannot always read."""
        return to_json(self._arguments.unwrap(arguments)).decode()

    def parse(self, text: str) -> Out:
        """Read an answer from a tool's result, or from a reply that is JSON, fenced or not."""
        return self._arguments.read(text)

"""Typed output, which a model gives by calling one more tool, or as JSON where its provider enforces the schema."""

from contextlib import suppress
from typing import Any, Generic, TypeVar

from pydantic_core import from_json, to_json

from greenroom.components.tools.base import InlineTool, ToolOptions
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.context import Context
from greenroom.core.codec import Codec
from greenroom.schema.messages import Message, Text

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

    def parse_reply(self, reply: Message) -> Out:
        """Native output is this tool's arguments, in the reply's last text. Raises ValidationError."""
        texts = [block.text for block in reply.content if isinstance(block, Text) and block.text.strip()]
        with suppress(ValueError, LookupError, TypeError):
            return self.parse(to_json(self._arguments.unwrap(from_json(texts[-1]))).decode())
        return self.parse(reply.text)

    def parse(self, text: str) -> Out:
        """Read an answer from a tool's result, or from a reply that is JSON, fenced or not."""
        return self._arguments.read(text)

"""Typed output, which a model gives by calling one more tool."""

from typing import Any, Generic, TypeVar

from pydantic import ValidationError, create_model

from greenroom.components.tools.base import Tool, ToolError, ToolOptions
from greenroom.components.tools.function import UntitledSchema
from greenroom.core.codec import Codec, explain
from greenroom.core.context import Context
from greenroom.core.placement import Placement
from greenroom.core.steps import Effect

Out = TypeVar("Out")


class OutputTool(Tool, Generic[Out]):
    name = "final_answer"
    description = "Give your final answer. This ends your work."
    options = ToolOptions(return_direct=True)

    def __init__(self, codec: Codec[Out]) -> None:
        self._codec = codec
        self.parameters = codec.adapter.json_schema(schema_generator=UntitledSchema)
        # A tool's arguments are an object with named properties, so any other type is wrapped in one.
        self._wrapped = "properties" not in self.parameters
        if self._wrapped:
            wrapper = create_model("Answer", answer=(codec.annotation, ...))
            self.parameters = wrapper.model_json_schema(schema_generator=UntitledSchema)

    @property
    def effect(self) -> Effect:
        return "none"

    def placement(self, shared: Placement) -> None:
        return None

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """`run` validates by the type, which accepts more than its schema does."""
        return arguments

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        if self._wrapped and "answer" not in arguments:
            raise ToolError('Invalid answer: put it in the argument "answer".')
        try:
            output = self._codec.adapter.validate_python(
                arguments["answer"] if self._wrapped else arguments, strict=False
            )
        except ValidationError as error:
            raise ToolError(f"Invalid answer: {explain(error)}") from None
        return self._codec.adapter.dump_json(output, by_alias=True, round_trip=True).decode()

    def parse(self, text: str) -> Out:
        """Read an answer from a tool's result, or from a reply that is JSON, fenced or not."""
        bare = text.strip().removeprefix("```json").strip("`")
        return self._codec.adapter.validate_json(bare)

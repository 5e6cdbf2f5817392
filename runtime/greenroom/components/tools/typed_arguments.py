"""A value of any type, as a tool's arguments."""

from dataclasses import fields, is_dataclass
from typing import Any, Generic, TypeVar

from pydantic import ValidationError, create_model
from pydantic_core import from_json, to_json

from greenroom.components.tools.base import ToolError
from greenroom.components.tools.function import UntitledSchema
from greenroom.components.tools.near_misses import json_in, unquoted
from greenroom.core.codec import Codec, explain

T = TypeVar("T")


class TypedArguments(Generic[T]):
    """Arguments are an object with named properties, so any other type is wrapped in one, under `name`."""

    def __init__(self, codec: Codec[T], name: str) -> None:
        self._codec = codec
        self.schema = codec.adapter.json_schema(schema_generator=UntitledSchema)
        self._wrapper = None if "properties" in self.schema else name
        if self._wrapper:
            wrapped: dict[str, Any] = {name: (codec.annotation, ...)}
            self.schema = create_model("Arguments", **wrapped).model_json_schema(schema_generator=UntitledSchema)
        self.schema.pop("title", None)

    def parse(self, arguments: dict[str, Any], label: str = "arguments") -> T:
        if self._wrapper and self._wrapper not in arguments:
            raise ToolError(f'Invalid {label}: give the argument "{self._wrapper}".')
        try:
            return self._codec.adapter.validate_python(self.unwrap(arguments), strict=False)
        except ValidationError as error:
            raise ToolError(f"Invalid {label}: {explain(error)}") from None

    def read(self, text: str) -> T:
        """The value from a model's own text, with near misses repaired. Raises ValidationError."""
        adapter, text = self._codec.adapter, json_in(text)
        try:
            return adapter.validate_json(text, strict=False)
        except ValidationError as error:
            try:
                data = from_json(text)
            except (ValueError, TypeError):
                raise error from None
        return adapter.validate_json(to_json(unquoted(data, self._codec.schema)), strict=False)

    def unwrap(self, arguments: dict[str, Any]) -> Any:
        return arguments[self._wrapper] if self._wrapper else arguments

    def as_text(self, arguments: dict[str, Any]) -> str:
        """Text as it is, and any other value as JSON."""
        value = self.parse(arguments)
        return value if isinstance(value, str) else self._codec.adapter.dump_json(value, by_alias=True).decode()

    def by_name(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Each argument as its type makes it, defaults included."""
        value: Any = self.parse(arguments)
        if self._wrapper:
            return {self._wrapper: value}
        if is_dataclass(value):
            return {each.name: getattr(value, each.name) for each in fields(value)}
        return dict(value)

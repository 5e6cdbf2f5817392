"""A client's JSON as a root's input."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, TypeAdapter, ValidationError

from greenroom.compose.runnable import Runnable
from greenroom.core.codec import explain, json_text
from greenroom.schema.errors import InvalidInput
from greenroom.schema.messages import Audio, Content, File, Image, Message, Text

MAX_NEW_MESSAGES = 100


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", val_json_bytes="base64")


class _Text(_Part):
    type: Literal["text"]
    text: str

    def block(self) -> Content:
        return Text(self.text)


class _Media(_Part):
    """Inline only: given a URL, a model server would fetch it from inside the operator's network."""

    type: Literal["image", "audio", "file"]
    data: bytes = Field(min_length=1)
    media_type: str = Field(pattern=r"^[\w.+-]+/[\w.+-]+$")
    name: str | None = None

    def block(self) -> Content:
        if self.type == "file":
            return File(data=self.data, media_type=self.media_type, name=self.name)
        return (Image if self.type == "image" else Audio)(data=self.data, media_type=self.media_type)


class _UserMessage(_Part):
    """A client may not speak as the system, the model or a tool."""

    role: Literal["user"]
    content: Annotated[
        list[Annotated[_Text | _Media, Discriminator("type")]],
        Field(min_length=1),
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ]


_MESSAGES = TypeAdapter[list[_UserMessage]](
    Annotated[list[_UserMessage], Field(min_length=1, max_length=MAX_NEW_MESSAGES)]
)


def user_messages(given: Any) -> list[Message]:
    if isinstance(given, str):
        return [Message.user(given)]
    try:
        messages = _MESSAGES.validate_python(given if isinstance(given, list) else [given])
    except ValidationError as error:
        raise InvalidInput(
            'An agent takes text, or messages such as {"role": "user", "content": [{"type": "text", "text": "Hi"}, '
            f'{{"type": "image", "data": BASE64, "media_type": "image/png"}}]}}. {explain(error)}'
        ) from None
    return [Message.user(*(part.block() for part in message.content)) for message in messages]


def input_for(root: Runnable[Any, Any], given: Any) -> Any:
    if root.kind == "agent":
        return user_messages(given)
    try:
        return root.request_codec.adapter.validate_json(json_text(given), extra="forbid")
    except ValidationError as error:
        raise InvalidInput(f"The input does not fit {root.request_codec.name}: {explain(error)}") from None

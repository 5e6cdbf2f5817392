"""Variables in, messages out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError

from greenroom.core.codec import MESSAGES, explain
from greenroom.schema.errors import DefinitionError, InvalidInput
from greenroom.schema.messages import Message, Text

Speaker = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class History:
    variable: str
    optional: bool

    def messages(self, variables: Mapping[str, Any]) -> list[Message]:
        given = variables.get(self.variable)
        if given is None and not self.optional:
            raise InvalidInput(f"The template needs messages in {self.variable!r}. Pass them, or set optional=True.")
        try:
            # Messages in an untyped mapping come back from the store as plain data.
            return MESSAGES.load([] if given is None else given)
        except ValidationError as error:
            raise InvalidInput(f"{self.variable!r} must be a list of Messages: {explain(error)}") from None


class ChatTemplate:
    """Each part is a `(role, Jinja text)` pair, a `ChatTemplate.history(...)`, or a Message to include as it is."""

    idempotent = True

    def __init__(self, *parts: tuple[Speaker, str] | History | Message) -> None:
        from greenroom.components.prompts.jinja import compiled

        for part in parts:
            match part:
                case ("system" | "user" | "assistant", str(source)):
                    compiled(source)
                case History() | Message():
                    pass
                case _:
                    raise DefinitionError(
                        'A part of a template is ("system", "user" or "assistant", text), '
                        f"ChatTemplate.history(name) or a Message, not {part!r}."
                    )
        self._parts = parts

    @staticmethod
    def history(variable: str = "history", *, optional: bool = False) -> History:
        """A place for the messages in `variable`, which are never rendered."""
        return History(variable, optional)

    async def invoke(self, input: Mapping[str, Any]) -> list[Message]:
        from greenroom.components.prompts.jinja import render

        if not isinstance(input, Mapping):
            raise InvalidInput(f"A template takes a mapping of its variables, not a {type(input).__name__}.")
        messages: list[Message] = []
        for part in self._parts:
            if isinstance(part, History):
                messages += part.messages(input)
            elif isinstance(part, Message):
                messages.append(part)
            else:
                messages.append(Message(part[0], (Text(render(*part, input)),)))
        return messages

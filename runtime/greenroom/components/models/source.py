"""A model, given as an object or as a function of the Context."""

from collections.abc import Awaitable, Callable

from greenroom.components.models.base import ChatModel
from greenroom.core.context import Context
from greenroom.core.threads import call_anywhere
from greenroom.schema.errors import DefinitionError

ModelSource = ChatModel | Callable[[Context], ChatModel | Awaitable[ChatModel]]


def require_model_source(owner: str, source: object) -> None:
    if isinstance(source, type):
        raise DefinitionError(f"{owner} needs a model object, not a class: write {source.__name__}(...).")
    if not (isinstance(source, ChatModel) or callable(source)):
        example = f"OpenAIChat({source if isinstance(source, str) else 'name'!r})"
        raise DefinitionError(f"{owner} needs a model object, such as {example}, or a function of the Context.")


async def model_from(owner: str, source: ModelSource, ctx: Context) -> ChatModel:
    model = source if isinstance(source, ChatModel) else await call_anywhere(source, ctx)
    if not isinstance(model, ChatModel):
        raise DefinitionError(f"The function given to {owner} must return a model object, not {type(model).__name__}.")
    return model

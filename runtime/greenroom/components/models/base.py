"""What every chat model provides, and the ways to give one to an agent."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Self, cast

from greenroom.components.models.history import adapt_history, is_private
from greenroom.components.models.metering import closing_chunk
from greenroom.components.models.quirks import Quirks
from greenroom.components.models.request_json import Schema, adapt_tools
from greenroom.components.models.step import calls_set_off, model_step
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.components.models.transport.route import Route, check_settings
from greenroom.context import Context
from greenroom.core.addresses import digest
from greenroom.core.codec import MESSAGES
from greenroom.core.frame import current_frame
from greenroom.core.functions import call_anywhere
from greenroom.core.journal.records import CallId
from greenroom.core.steps.calls import DurableCall
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Block, Chunk, Message, ToolCall, ToolSpec, join_chunks
from greenroom.schema.usage import Price

# By the prefix of a model string: the module in this package, its class, and the class's settings.
MODEL_STRINGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "openai": ("openai.responses", "OpenAIResponses", {}),
    "anthropic": ("anthropic.chat", "AnthropicChat", {}),
    "gemini": ("gemini.chat", "GeminiChat", {}),
    "deepseek": ("openai.chat", "OpenAIChat", {"provider": "deepseek"}),
    "openrouter": ("openai.chat", "OpenAIChat", {"provider": "openrouter"}),
    "ollama": ("openai.chat", "OpenAIChat", {"provider": "ollama"}),
}


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """What one attempt sends, and where. The messages and tools already fit the provider's quirks.

    `output_schema` is what `native_schema` gave, when the reply's text must be JSON of that schema.
    """

    endpoint: Endpoint
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    output_schema: Schema | None = None


class _Unnamed:
    """The name of a model that sets none. A plain default would become that of a dataclass subclass's field."""

    def __get__(self, model: object, _: type) -> str:
        if model is None:
            raise AttributeError("name")
        return ""


class ChatModel:
    """A chat model. A subclass implements `attempt`, and gets retries, rate limits, balancing and size limits.

    It is sent to actors, so it opens its clients on first use.
    """

    name: str = cast(str, _Unnamed())
    tools: Sequence[ToolSpec] = ()
    # The one of `tools` that takes a typed answer.
    output_tool: str | None = None
    # The longest reply, which a run with a token budget reserves before each call.
    max_tokens: int | None = None
    endpoints: Sequence[Endpoint] = (Endpoint(),)
    quirks: Quirks = Quirks()
    rate_limit: RateLimit | None = None
    max_retries: int = 3
    idle_timeout: float = 300.0
    # For a model whose provider reports no cost, and that genai-prices does not list.
    price: Price | None = None

    def configure(
        self,
        name: str,
        endpoints: Sequence[Endpoint],
        *,
        max_tokens: int | None,
        rate_limit: RateLimit | None,
        max_retries: int,
        idle_timeout: float,
        price: Price | None = None,
    ) -> None:
        """Check and keep the settings that every provider's constructor takes."""
        self.name, self.endpoints, self.max_tokens = name, endpoints, max_tokens
        self.rate_limit, self.max_retries, self.idle_timeout = rate_limit, max_retries, idle_timeout
        check_settings(self)
        if not isinstance(price, Price | None):
            raise DefinitionError("price is a Price, such as Price(input=3, output=15): dollars for a million tokens.")
        self.price = price

    def attempt(self, request: ChatRequest) -> AsyncGenerator[Chunk, None]:
        """Send one request, and yield its reply as it is produced. Raise RequestFailed if it fails.

        An empty Chunk says that the server is at work, and holds off the idle timeout: yield one as soon as the request
        is accepted. A whole reply has one of the finish reasons stop, tool_calls, pause, length, content_filter and
        refusal. With any other, or none, or with no content, the model is asked again.
        """
        raise DefinitionError(f"{type(self).__name__} must implement attempt(request).")

    def request_settings(self) -> Mapping[str, Any]:
        """What a request holds besides its messages and tools. It is recorded, without what looks like a secret."""
        return {"max_tokens": self.max_tokens}

    def quirks_at(self, endpoint: Endpoint) -> Quirks:
        return self.quirks

    def native_schema(self, schema: Schema, request: ChatRequest) -> Schema | None:
        """The schema in the form to which the provider can hold this request's reply, or None if it cannot.

        With None, the model is offered a tool that takes the answer.
        """
        return None

    async def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        """Yield the reply as it is produced, through as many attempts as it takes. Raises ModelError."""
        route = Route(self, messages)

        async def attempt(endpoint: Endpoint) -> AsyncGenerator[Chunk, None]:
            quirks = self.quirks_at(endpoint)
            offered, output_schema = self._offer(endpoint, messages)
            tools = adapt_tools(offered, quirks)
            asked = [*messages, Message.user(route.correction)] if route.correction else messages
            host = f"{endpoint.host}/{self.name}" if quirks.private_to_model else endpoint.host
            history = adapt_history(asked, tools, quirks, host)
            route.has_effects = bool(calls_set_off(history.messages))
            names = {sent.name: tool.name for sent, tool in zip(tools, offered, strict=True) if sent.name != tool.name}
            marked = False
            async with aclosing(self.attempt(ChatRequest(endpoint, history.messages, tools, output_schema))) as chunks:
                async for chunk in chunks:
                    if not marked and (chunk.provider or any(is_private(block, quirks) for _, block in chunk.parts)):
                        marked = True
                        yield Chunk(provider=history.origin)
                    if names:
                        chunk = replace(chunk, parts=tuple((at, _named(block, names)) for at, block in chunk.parts))
                    yield chunk

        async with aclosing(route.stream(attempt)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _offer(self, endpoint: Endpoint, messages: Sequence[Message]) -> tuple[Sequence[ToolSpec], Schema | None]:
        """The tools to offer, and the schema that stands in for the output tool if the provider can enforce it."""
        if output := self.output_tool and next((tool for tool in self.tools if tool.name == self.output_tool), None):
            others = [tool for tool in self.tools if tool is not output]
            if schema := self.native_schema(output.parameters, ChatRequest(endpoint, messages, others)):
                return others, schema
        return self.tools, None

    async def generate(self, messages: Sequence[Message]) -> Message:
        """The whole reply. Inside a run this is a recorded step, known by its messages and counted in usage."""
        if (frame := current_frame.get()) is None:
            chunks: list[Chunk] = []
            async for chunk in self.stream(messages):
                closing = closing_chunk(self, messages, chunks, ended=False) if chunk.restart else None
                chunks += filter(None, [closing, chunk])
            return join_chunks(filter(None, [*chunks, closing_chunk(self, messages, chunks, ended=True)]))
        asked = digest(MESSAGES.adapter.dump_python(list(messages), exclude_none=True), size=6)
        call = DurableCall(frame, CallId(f"generate:{asked.hex()}", digest(self.name, size=8)))
        step = model_step(call.frame, self, messages, replace(call.intent, speaker=f"{frame.agent}:generate"))
        return await call.perform(step, has_effects=False)

    def bind_tools(self, tools: Sequence[ToolSpec]) -> Self:
        """Return a copy that offers these tools."""
        bound = copy.copy(self)
        bound.tools = tuple(tools)
        return bound

    def bind_output(self, tool: str) -> Self:
        """Return a copy that knows which of its tools takes the typed answer.

        Where the provider has native structured output, the answer comes as the reply's text instead.
        """
        bound = copy.copy(self)
        bound.output_tool = tool
        return bound

    def prepare(self) -> None:
        """Do slow set-up, such as imports, while an actor starts rather than in its first run."""


def _named(block: Block, names: dict[str, str]) -> Block:
    return replace(block, name=names.get(block.name, block.name)) if isinstance(block, ToolCall) else block


ModelFunction = Callable[[Context], ChatModel | str | Awaitable[ChatModel | str]]
ModelSource = ChatModel | str | ModelFunction


def chat_model(name: str, **settings: Any) -> ChatModel:
    """The model that a string such as "anthropic:claude-sonnet-4-5" names. `settings` go to its class."""
    prefix, _, model = name.partition(":")
    if prefix not in MODEL_STRINGS or not model:
        raise DefinitionError(
            f'A model string is "provider:model", such as "openai:gpt-5", not {name!r}. The providers: '
            f"{', '.join(MODEL_STRINGS)}. For another server, write OpenAIChat({name!r}, base_url=...)."
        )
    module, kind, fixed = MODEL_STRINGS[prefix]
    built: ChatModel = getattr(import_module(f"{__package__}.{module}"), kind)(model, **fixed, **settings)
    return built


def model_source(owner: str, source: ModelSource) -> ChatModel | ModelFunction:
    """What was given as a model, checked. A string is built now, so that the caller's keys travel with it."""
    if isinstance(source, str):
        return chat_model(source)
    if isinstance(source, type):
        raise DefinitionError(f"{owner} needs a model object, not a class: write {source.__name__}(...).")
    if not (isinstance(source, ChatModel) or callable(source)):
        raise DefinitionError(
            f'{owner} needs a model: a string such as "openai:gpt-5", a model object, or a function of the Context.'
        )
    return source


async def model_from(owner: str, source: ModelSource, ctx: Context) -> ChatModel:
    model = source if isinstance(source, ChatModel | str) else await call_anywhere(source, ctx)
    if isinstance(model, str):
        return chat_model(model)
    if not isinstance(model, ChatModel):
        raise DefinitionError(f"The function given to {owner} must return a model object, not {type(model).__name__}.")
    return model

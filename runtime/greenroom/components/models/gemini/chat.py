"""A model behind the Gemini API."""

import importlib
import json
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from os import environ
from typing import Any

from greenroom.components.models.base import ChatModel, ChatRequest
from greenroom.components.models.gemini.request import Json, conversation
from greenroom.components.models.quirks import Quirks
from greenroom.components.models.request_json import Schema, check_no_hosted_mcp, check_options, dump, strict_schema
from greenroom.components.models.transport.endpoint import ApiKey, Endpoint, Service, show_urls
from greenroom.core.extras import needing_extra
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Chunk
from greenroom.schema.usage import Price

_SERVICE = Service("https://generativelanguage.googleapis.com", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL")

_MEDIA = (
    r"image/(png|jpeg|webp|heic|heif)|application/pdf"
    r"|audio/(wav|x-wav|mp3|mpeg|aiff|aac|ogg|flac)|video/(mp4|mpeg|quicktime|webm|3gpp)"
)
_GEMINI_2 = Quirks(
    call_ids=r"(?s).+",
    names_start_with_letter=True,
    max_tools=512,
    media=_MEDIA,
    tool_media=_MEDIA,
    media_by_url=_MEDIA,
    user_after_tool=True,
    alternates=True,
)
_GEMINI_3 = replace(_GEMINI_2, media_in_results=True, tool_media=r"image/(png|jpeg|webp)|application/pdf")
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b|gemma")
_WITH_SCHEMAS = re.compile(r"gemini-(?!1\b|.*(image|tts))")
_SCHEMA_WORDS = {
    *("type", "format", "title", "description", "enum", "anyOf", "$defs", "minimum", "maximum"),
    *("properties", "additionalProperties", "required", "items", "minItems", "maxItems"),
}
_RESERVED_OPTIONS = {
    "contents": "Each request carries the whole history.",
    "systemInstruction": "Use the agent's instructions.",
    "tools": "Use hosted_tools, or the agent's tools.",
    **dict.fromkeys(
        ("temperature", "topP", "topK", "seed", "stopSequences", "thinkingConfig"), 'Put it in "generationConfig".'
    ),
}


class GeminiChat(ChatModel):
    """A Gemini model, on Google's Gemini API or on Vertex AI. Other arguments are as for OpenAIChat.

    Args:
        base_url: Without the API's version. Defaults to GOOGLE_GEMINI_BASE_URL, else Google's.
        api_key: Defaults to GEMINI_API_KEY, else GOOGLE_API_KEY, but only for the server that `base_url` defaults to.
        client: A function that makes a `google.genai.Client`, in place of `base_url` and `api_key`.
        thinking: A level such as "low" for Gemini 3, or a budget of tokens for 2.5. Summaries of thoughts are read.
        hosted_tools: Tools that Google runs, as the API writes them, such as `{"googleSearch": {}}`.
        options: Other fields of the request body, such as `generationConfig` and `safetySettings`.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: ApiKey | None = None,
        client: Callable[[], object] | None = None,
        headers: Mapping[str, str] | None = None,
        thinking: str | int | None = None,
        hosted_tools: Sequence[Mapping[str, Any]] = (),
        max_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        rate_limit: RateLimit | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
        price: Price | None = None,
    ) -> None:
        self.configure(
            model,
            _endpoints(base_url, api_key, headers, client),
            max_tokens=max_tokens,
            rate_limit=rate_limit,
            max_retries=max_retries,
            idle_timeout=idle_timeout,
            price=price,
        )
        if re.search(r"\.\.|[\s?&#]", model):
            raise DefinitionError(f"A Gemini model has a name such as 'gemini-2.5-flash', not {model!r}.")
        if not all(isinstance(tool, Mapping) and "functionDeclarations" not in tool for tool in hosted_tools):
            raise DefinitionError(
                'hosted_tools is a list such as [{"googleSearch": {}}]. Functions go in the agent\'s tools.'
            )
        check_no_hosted_mcp(*hosted_tools)
        self._client, self._hosted_tools = client, [dict(tool) for tool in hosted_tools]
        self._options = dict(options or {})
        check_options(self._options | {"hosted_tools": self._hosted_tools}, _RESERVED_OPTIONS)
        defaults = {"maxOutputTokens": max_tokens, "thinkingConfig": _thinking_config(thinking)}
        self._generation = defaults | (self._options.pop("generationConfig", None) or {})
        self._tool_config = self._options.pop("toolConfig", None) or {}
        self._is_gemini_3 = not _BEFORE_GEMINI_3.search(model)
        # A signature is good only for the model that wrote it.
        self.quirks = replace(_GEMINI_3 if self._is_gemini_3 else _GEMINI_2, name=f"gemini:{model}")

    def __repr__(self) -> str:
        place = "client=..." if self._client else f"base_url={show_urls(self.endpoints)}"
        return f"GeminiChat({self.name!r}, {place})"

    def request_settings(self) -> Mapping[str, Any]:
        generation = {name: value for name, value in self._generation.items() if value is not None}
        parts = {"generationConfig": generation, "toolConfig": self._tool_config, "hosted_tools": self._hosted_tools}
        return {name: part for name, part in parts.items() if part} | self._options

    def prepare(self) -> None:
        with needing_extra("gemini"):
            importlib.import_module("greenroom.components.models.gemini.client")

    def native_schema(self, schema: Schema, request: ChatRequest) -> Schema | None:
        able = _WITH_SCHEMAS.search(self.name) and (self._is_gemini_3 or not (request.tools or self._hosted_tools))
        overridden = "responseMimeType" in self._generation or "functionCallingConfig" in self._tool_config
        strict = strict_schema(schema) if able and not overridden else None
        return strict if strict and _is_enforced(strict, strict.get("$defs", {})) else None

    def attempt(self, request: ChatRequest) -> AsyncGenerator[Chunk, None]:
        with needing_extra("gemini"):
            from greenroom.components.models.gemini.client import stream_reply

        return stream_reply(request.endpoint, self._client, self.name, self._body(request))

    def _body(self, request: ChatRequest) -> Json:
        generation, tools, tool_config = dict(self._generation), list(self._hosted_tools), dict(self._tool_config)
        if request.output_schema:
            generation |= {"responseMimeType": "application/json", "responseJsonSchema": request.output_schema}
        if request.tools:
            functions = [
                {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
                for tool in request.tools
            ]
            tools.append({"functionDeclarations": functions})
            if self._hosted_tools and self._is_gemini_3:
                tool_config.setdefault("includeServerSideToolInvocations", True)
        else:
            tool_config.pop("functionCallingConfig", None)
        body = conversation(request.messages, signs_calls=self._is_gemini_3) | self._options
        body |= {"generationConfig": _given(generation), "tools": tools or None, "toolConfig": tool_config or None}
        # The SDK would send lone surrogates, which servers refuse.
        checked: Json = json.loads(dump(_given(body)))
        return checked


def _endpoints(
    base_url: str | Sequence[str] | None, api_key: ApiKey | None, headers: Mapping[str, str] | None, client: object
) -> list[Endpoint]:
    if client is not None:
        if not callable(client) or base_url is not None or api_key is not None:
            raise DefinitionError(
                "client is a function that makes the client, such as lambda: genai.Client(...). "
                "Give the URL and the key to that client, not to GeminiChat."
            )
        return Service().endpoints(None, None, headers)
    other_variable = environ.get("GOOGLE_API_KEY") and not environ.get("GEMINI_API_KEY")
    service = replace(_SERVICE, key_variable="GOOGLE_API_KEY") if other_variable else _SERVICE
    endpoints = service.endpoints(base_url, api_key, headers)
    if any("?" in endpoint.url for endpoint in endpoints):
        raise DefinitionError("Gemini's base_url cannot have a query. Give the key as api_key.")
    return endpoints


def _thinking_config(thinking: str | int | None) -> Json | None:
    if thinking is None:
        return None
    if isinstance(thinking, str):
        return {"thinkingLevel": thinking.upper(), "includeThoughts": True}
    if type(thinking) is not int:
        raise DefinitionError('thinking is a level, such as "low" or "high", or a number of tokens.')
    return {"thinkingBudget": thinking, "includeThoughts": thinking != 0}


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _is_enforced(node: Schema, definitions: dict[str, Schema]) -> bool:
    """Gemini ignores the keywords that it does not know, and refuses a type that must contain itself."""
    if "$ref" in node:
        others = dict(definitions)
        target = others.pop(node["$ref"].removeprefix("#/$defs/"), None)
        return target is not None and _is_enforced(target, others)
    inner = filter(None, [*node.get("properties", {}).values(), *node.get("anyOf", ()), node.get("items")])
    return node.keys() <= _SCHEMA_WORDS and all(_is_enforced(schema, definitions) for schema in inner)

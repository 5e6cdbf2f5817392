"""The providers that speak OpenAI's APIs: where each is, and its quirks."""

import os
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from greenroom.components.models.quirks import IMAGES, IMAGES_AND_PDF, Quirks
from greenroom.components.models.transport.endpoint import Service
from greenroom.schema.errors import DefinitionError

EchoReasoning = Literal["auto", "always", "never"]
_HEADER_VARIABLES = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


def environment_headers() -> dict[str, str]:
    headers = {name: value for name, source in _HEADER_VARIABLES.items() if (value := os.environ.get(source))}
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip().lower()] = value.strip()
    return headers


OPENAI = Service("https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL", environment_headers)


@dataclass(frozen=True, kw_only=True)
class Dialect(Quirks):
    """The quirks of a server that speaks one of OpenAI's APIs."""

    # The hosts that are known to speak it.
    hosts: str = ""
    service: Service = OPENAI
    max_tokens_field: str = "max_tokens"
    echo_reasoning: EchoReasoning = "auto"
    # Whether it takes `stream_options`, and a `name` on a user's message.
    optional_fields: bool = True
    # Whether it takes, or ignores, the fields in a block's `provider`, such as `cache_control`.
    part_fields: bool = True
    # What stands for the thought signature of a call that another model made.
    missing_signature: str = ""
    # The models that can be held to a schema, with or without tools.
    schema_models: str = ""


def _service(name: str, url: str) -> Service:
    return Service(url, f"{name}_API_KEY", f"{name}_BASE_URL")


_OPENAI = Dialect(
    name="openai",
    hosts=r"(.*\.)?api\.openai\.com",
    max_tools=128,
    user_after_tool=True,
    # Its reasoning models refuse the old name, and other servers ignore the new one.
    max_tokens_field="max_completion_tokens",
    schema_models=r"(?!gpt-3|gpt-4(-|$)|gpt-4o-2024-05|o1-(mini|preview)|.*(audio|chat-latest|chatgpt)).*",
)
_IMAGES_ONLY = Dialect(name="", part_fields=False, media=IMAGES, tool_media=IMAGES)
_DIALECTS = (
    _OPENAI,
    # A deployment's name need not tell which model it is, and Azure also serves other makers' models.
    replace(
        _OPENAI,
        name="azure",
        hosts=r".*\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)",
        user_after_tool=False,
        schema_models=r"gpt-(4\.1|[5-9]).*|o[3-9].*",
    ),
    Dialect(
        name="deepseek",
        hosts=r"api\.deepseek\.com",
        service=_service("DEEPSEEK", "https://api.deepseek.com"),
        max_tools=128,
        media="",
        tool_media="",
        alternates=True,
        echo_reasoning="always",
    ),
    Dialect(
        name="openrouter",
        private_to_model=True,
        hosts=r"openrouter\.ai",
        service=_service("OPENROUTER", "https://openrouter.ai/api/v1"),
    ),
    replace(_IMAGES_ONLY, name="ollama", service=_service("OLLAMA", "http://localhost:11434/v1"), media_by_url=""),
    replace(
        _IMAGES_ONLY,
        name="groq",
        hosts=r"api\.groq\.com",
        service=_service("GROQ", "https://api.groq.com/openai/v1"),
        max_tools=128,
        echo_reasoning="never",
    ),
    replace(
        _IMAGES_ONLY,
        name="mistral",
        hosts=r"(api|codestral)\.mistral\.ai",
        service=_service("MISTRAL", "https://api.mistral.ai/v1"),
        call_ids=r"[A-Za-z0-9]{9}",
        max_tools=128,
        alternates=True,
        echo_reasoning="never",
        optional_fields=False,
    ),
    replace(
        _IMAGES_ONLY,
        name="google",
        hosts=r"(generativelanguage|.*aiplatform)\.googleapis\.com",
        service=Service("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
        names_start_with_letter=True,
        alternates=True,
        missing_signature="skip_thought_signature_validator",
    ),
)
_COMPATIBLE = Dialect(name="chat")


def dialect_named(provider: str) -> Dialect:
    for dialect in _DIALECTS:
        if dialect.name == provider:
            return dialect
    raise DefinitionError(f"provider is one of {', '.join(dialect.name for dialect in _DIALECTS)}, not {provider!r}.")


@lru_cache(maxsize=256)
def chat_dialect(provider: str | None, host: str) -> Dialect:
    if provider:
        return dialect_named(provider)
    return next((dialect for dialect in _DIALECTS if re.fullmatch(dialect.hosts, host)), _COMPATIBLE)


@lru_cache(maxsize=256)
def responses_dialect(provider: str | None, host: str) -> Dialect:
    """The same provider's rules for the Responses API."""
    return replace(
        chat_dialect(provider, host),
        name="responses",
        call_ids=r".{1,64}",
        media=IMAGES_AND_PDF,
        media_by_url=IMAGES_AND_PDF,
        media_in_results=True,
        one_system=False,
        user_after_tool=True,
        alternates=False,
    )

"""The parts of a request body that the OpenAI APIs write alike, and the settings that no request could carry."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from greenroom.schema.errors import DefinitionError, ModelError
from greenroom.schema.messages import Media

_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def request_body(options: Mapping[str, Any], field: bytes, history: Iterable[bytes], tools: Sequence[bytes]) -> bytes:
    """`history` goes under `field`. `options` are the other fields; one that is None is left out."""
    fields = {k: v for k, v in options.items() if v is not None and (tools or k not in _TOOL_OPTIONS)}
    body = [dump(fields)[:-1], b',"', field, b'":[', b",".join(history), b"]"]
    if tools:
        body += b',"tools":[', b",".join(tools), b"]"
    return b"".join([*body, b"}"])


def media_url(media: Media) -> str:
    return media.url or f"data:{media.media_type};base64,{base64.b64encode(media.data or b'').decode()}"


def dump(value: Any) -> bytes:
    try:
        return _to_json(value).encode(errors="replace")  # Servers refuse lone surrogates.
    except (TypeError, ValueError) as error:
        raise ModelError(f"The model's options, tools and messages must be JSON: {error}.") from None


def check_options(options: Mapping[str, Any], reserved: Mapping[str, str]) -> None:
    """`reserved` says, for each field that the model writes itself, what to do instead."""
    for name, instead in reserved.items():
        if name in options:
            raise DefinitionError(f"options cannot set {name!r}. {instead}")
    try:
        dump(options)
    except ModelError as error:
        raise DefinitionError(str(error)) from None


def check_no_hosted_mcp(*settings: Mapping[str, Any]) -> None:
    """For an API that calls MCP servers with no approval, so that nothing could record a call before it is made."""
    if any(each.keys() & {"mcp_servers", "mcpServers"} or each.get("type") == "mcp_toolset" for each in settings):
        raise DefinitionError(
            "This provider calls MCP servers without approval, so a retry or a resume could repeat their effects. "
            "Put an MCPServer in the agent's tools instead."
        )

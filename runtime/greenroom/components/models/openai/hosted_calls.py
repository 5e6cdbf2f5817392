"""Calls that a model's provider makes once a person approves."""

from typing import Any

from pydantic_core import from_json

from greenroom.components.tools.base import InlineTool, ToolOptions
from greenroom.context import Context
from greenroom.schema.messages import ToolCall


class HostedCall(InlineTool):
    """The tool that stands for one hosted call while it awaits approval. Running it only notes the approval."""

    options = ToolOptions(approval=True)

    def __init__(self, call: ToolCall) -> None:
        self.name = call.name
        try:
            # The provider takes only a yes or a no, so no edit fits.
            self.parameters = {"const": from_json(call.arguments, allow_inf_nan=False)}
        except ValueError:
            self.parameters = {}  # The gate refuses such a call.

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        return "A person approved this call. The model's provider makes it, so its outcome is not in this message."

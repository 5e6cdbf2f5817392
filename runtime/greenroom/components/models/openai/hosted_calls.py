"""Calls that a model's provider makes once a person approves: the approval, and the request that sets them off."""

from typing import Any

from pydantic_core import from_json

from greenroom.components.models.openai.responses_items import APPROVED
from greenroom.components.tools.base import InlineTool, ToolOptions
from greenroom.context import Context
from greenroom.core.steps.step import Step
from greenroom.schema.messages import Message, ToolCall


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
        return APPROVED


class ApprovedRequest(Step[Message]):
    """The model call in which the provider makes approved calls."""

    def from_answer(self, result: Any) -> Message:
        return Message.assistant(result)

    def answer_schema(self) -> dict[str, Any]:
        return {"type": "string", "description": "Text that stands for the model's lost reply."}

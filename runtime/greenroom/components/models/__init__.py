"""Chat models."""

from greenroom.components.models.base import ChatModel
from greenroom.components.models.openai_chat import OpenAIChat
from greenroom.components.models.openai_responses import OpenAIResponses
from greenroom.components.models.rate_limit import RateLimit

__all__ = ["ChatModel", "OpenAIChat", "OpenAIResponses", "RateLimit"]

"""Chat models."""

from greenroom.components.models.base import ChatModel
from greenroom.components.models.openai_chat import OpenAIChat

__all__ = ["ChatModel", "OpenAIChat"]

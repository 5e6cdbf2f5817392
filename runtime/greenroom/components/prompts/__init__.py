"""Prompt templates."""

from greenroom.components.prompts.chat_template import ChatTemplate

__all__ = ["ChatTemplate"]

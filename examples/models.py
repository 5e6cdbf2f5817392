"""The models that the examples use. Set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL for real ones."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

from greenroom import ChatModel, OpenAIChat, OpenAIEmbedder
from greenroom.testing import ScriptedModel, ScriptedServer

MODEL_NAME = os.environ.get("OPENAI_MODEL")
# A script needs no cluster, and the local host starts at once.
HOST: Literal["ray", "local"] = "ray" if MODEL_NAME else "local"


def choose_model(*script: Any) -> ChatModel:
    """The models that OPENAI_MODEL names, or else one that plays this script."""
    if MODEL_NAME:
        return OpenAIChat(MODEL_NAME)
    _mention_script()
    return ScriptedModel(*script)


@contextmanager
def choose_embedder() -> Iterator[OpenAIEmbedder]:
    """The one that OPENAI_EMBEDDING_MODEL names, or else a stand-in that lasts for the block."""
    if name := os.environ.get("OPENAI_EMBEDDING_MODEL"):
        yield OpenAIEmbedder(name)
        return
    print("OPENAI_EMBEDDING_MODEL is not set, so a stand-in matches words, not meaning.", file=sys.stderr)
    with ScriptedServer() as server:
        yield OpenAIEmbedder("scripted", base_url=server.url)


@cache
def _mention_script() -> None:
    print("OPENAI_MODEL is not set, so a script plays the model.", file=sys.stderr)

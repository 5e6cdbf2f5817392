"""The model that the examples use. Set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL for a real one."""

import os
import sys
from functools import cache
from typing import Any, Literal

from greenroom import ChatModel, OpenAIChat
from greenroom.testing import ScriptedModel

MODEL_NAME = os.environ.get("OPENAI_MODEL")
# A script needs no cluster, and the local host starts at once.
HOST: Literal["ray", "local"] = "ray" if MODEL_NAME else "local"


def choose_model(*script: Any) -> ChatModel:
    """The model that OPENAI_MODEL names, or else one that plays this script."""
    if MODEL_NAME:
        return OpenAIChat(MODEL_NAME)
    _mention_script()
    return ScriptedModel(*script)


@cache
def _mention_script() -> None:
    print("OPENAI_MODEL is not set, so a script plays the model.", file=sys.stderr)

"""Stand-ins for a real model: one in process and one over HTTP, which play the same scripts."""

from greenroom.testing.replies import (
    Attempts,
    Drop,
    Finish,
    HttpError,
    KeepAlive,
    Raw,
    Reply,
    Truncate,
    Wait,
    call,
)
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.scripted_model import ScriptedModel
from greenroom.testing.scripted_server import ScriptedServer
from greenroom.testing.store_contract import StoreContract

__all__ = [
    "Attempts",
    "Drop",
    "Finish",
    "HttpError",
    "KeepAlive",
    "Raw",
    "ReceivedRequest",
    "Reply",
    "ScriptedModel",
    "ScriptedServer",
    "StoreContract",
    "Truncate",
    "Wait",
    "call",
]

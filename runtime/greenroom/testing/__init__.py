"""Stand-ins for a real model, in process and over HTTP, and a check that a program survives crashes."""

from greenroom.testing.clock import Clock
from greenroom.testing.crash_check import CrashReport, check_crashes
from greenroom.testing.replies import Attempts, Drop, Finish, HttpError, KeepAlive, Raw, Reply, Truncate, Wait, call
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.scripted_model import ScriptedModel
from greenroom.testing.scripted_server import ScriptedServer
from greenroom.testing.store_contract import StoreContract

__all__ = [
    "Attempts",
    "Clock",
    "CrashReport",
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
    "check_crashes",
]

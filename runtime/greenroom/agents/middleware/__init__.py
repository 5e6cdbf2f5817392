"""Middleware: hooks around an agent, its model and its tools."""

from greenroom.agents.middleware.agents_md import AgentsMd
from greenroom.agents.middleware.audit import AuditLog
from greenroom.agents.middleware.base import AgentSetup, Middleware, ModelRequest
from greenroom.agents.middleware.clear import ClearResults
from greenroom.agents.middleware.files import FileTools
from greenroom.agents.middleware.memory import Memory
from greenroom.agents.middleware.offload import OffloadResults
from greenroom.agents.middleware.recovery import Failover, RetryModel
from greenroom.agents.middleware.redact import Redact
from greenroom.agents.middleware.reminders import NoticeLoops, WrapUp
from greenroom.agents.middleware.skills import Skills
from greenroom.agents.middleware.summarize import Summarize
from greenroom.agents.middleware.tool_search import ToolSearch
from greenroom.components.tools.base import ToolUse

__all__ = [
    "AgentSetup",
    "AgentsMd",
    "AuditLog",
    "ClearResults",
    "Failover",
    "FileTools",
    "Memory",
    "Middleware",
    "ModelRequest",
    "NoticeLoops",
    "OffloadResults",
    "Redact",
    "RetryModel",
    "Skills",
    "Summarize",
    "ToolSearch",
    "ToolUse",
    "WrapUp",
]

"""Durable trees of LLM agents on Ray."""

from greenroom.agents.agent import Agent
from greenroom.agents.agent_tool import AgentTool
from greenroom.agents.base import BaseAgent
from greenroom.agents.chat import Chat
from greenroom.agents.middleware import (
    AgentSetup,
    AgentsMd,
    AuditLog,
    ClearResults,
    Failover,
    FileTools,
    Memory,
    ModelRequest,
    NoticeLoops,
    OffloadResults,
    Redact,
    RetryModel,
    Skills,
    Summarize,
    ToolSearch,
    ToolUse,
    WrapUp,
)
from greenroom.agents.middleware.base import Middleware
from greenroom.agents.prebuilt.deep import DeepAgent
from greenroom.agents.prebuilt.plan_execute import PlanExecuteAgent
from greenroom.agents.prebuilt.supervisor import Supervisor
from greenroom.agents.transfer import break_loop, exit_flow, transfer_to_parent
from greenroom.agents.workflows import LoopAgent, ParallelAgent, SequentialAgent
from greenroom.components.mcp.server import MCPServer
from greenroom.components.mcp.target import MCPUnavailable
from greenroom.components.models.anthropic.chat import AnthropicChat
from greenroom.components.models.base import ChatModel, ChatRequest
from greenroom.components.models.gemini.chat import GeminiChat
from greenroom.components.models.openai.chat import OpenAIChat
from greenroom.components.models.openai.embedder import OpenAIEmbedder
from greenroom.components.models.openai.responses import OpenAIResponses
from greenroom.components.models.quirks import Quirks
from greenroom.components.models.requests import RecordedRequest
from greenroom.components.models.transport.failures import RequestFailed
from greenroom.components.prompts.chat_template import ChatTemplate
from greenroom.components.tenants.broker import BrokerTools, ToolBroker, ToolGrant
from greenroom.components.tenants.profiles import ModelProfile, TenantModels
from greenroom.components.tools.base import Tool, ToolError, ToolOptions
from greenroom.components.tools.function import tool
from greenroom.components.tools.shell import python_tool, shell_tool
from greenroom.components.tools.toolset import Toolset
from greenroom.compose.build.builders import Chain, Graph, Workflow
from greenroom.compose.build.drawing import mermaid
from greenroom.compose.run.scheduler import END, START
from greenroom.compose.runnable import Runnable
from greenroom.compose.tools.node import ToolsNode
from greenroom.context import Context
from greenroom.core.callbacks.handlers import Callback, RunInfo, StreamCopy
from greenroom.core.journal.recorder import StoredValue
from greenroom.core.signals import OutcomeLost
from greenroom.core.steps.children import Child
from greenroom.core.streams import Stream, register_joiner, register_merger
from greenroom.jobs.compare import Comparison
from greenroom.jobs.report import JobReport
from greenroom.limits.rate_limit import RateLimit
from greenroom.runner.client.answers import Decision
from greenroom.runner.client.job import Job
from greenroom.runner.client.job_results import JobItem, JobSummary
from greenroom.runner.client.operations import Operations
from greenroom.runner.client.run import Result, Run, RunSummary
from greenroom.runner.client.schedule import Schedule
from greenroom.runner.runner import Runner
from greenroom.sandbox.sandbox import Sandbox
from greenroom.schema.documents import Document
from greenroom.schema.errors import (
    Conflict,
    ContextOverflow,
    DeadlinePassed,
    DefinitionError,
    Expired,
    Failure,
    FileError,
    FileMissing,
    GreenroomError,
    HostError,
    InvalidAnswer,
    InvalidInput,
    JobHalted,
    LimitReached,
    Misfit,
    ModelError,
    ModelUnavailable,
    NeedsRunner,
    ReplyLost,
    RunCancelled,
    RunNotFound,
    RunPaused,
    SessionBusy,
    StepFailed,
    StoreError,
    UnstorableValue,
)
from greenroom.schema.events import Event
from greenroom.schema.interrupts import Approve, Completed, CompositeInterrupt, Interrupt, Reject, Retry
from greenroom.schema.messages import (
    Audio,
    Chunk,
    File,
    Image,
    Message,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from greenroom.schema.usage import Limits, Price, Usage
from greenroom.stores.entities import SessionSummary

__all__ = [
    "END",
    "START",
    "Agent",
    "AgentSetup",
    "AgentTool",
    "AgentsMd",
    "AnthropicChat",
    "Approve",
    "Audio",
    "AuditLog",
    "BaseAgent",
    "BrokerTools",
    "Callback",
    "Chain",
    "Chat",
    "ChatModel",
    "ChatRequest",
    "ChatTemplate",
    "Child",
    "Chunk",
    "ClearResults",
    "Comparison",
    "Completed",
    "CompositeInterrupt",
    "Conflict",
    "Context",
    "ContextOverflow",
    "DeadlinePassed",
    "Decision",
    "DeepAgent",
    "DefinitionError",
    "Document",
    "Event",
    "Expired",
    "Failover",
    "Failure",
    "File",
    "FileError",
    "FileMissing",
    "FileTools",
    "GeminiChat",
    "Graph",
    "GreenroomError",
    "HostError",
    "Image",
    "Interrupt",
    "InvalidAnswer",
    "InvalidInput",
    "Job",
    "JobHalted",
    "JobItem",
    "JobReport",
    "JobSummary",
    "LimitReached",
    "Limits",
    "LoopAgent",
    "MCPServer",
    "MCPUnavailable",
    "Memory",
    "Message",
    "Middleware",
    "Misfit",
    "ModelError",
    "ModelProfile",
    "ModelRequest",
    "ModelUnavailable",
    "NeedsRunner",
    "NoticeLoops",
    "OffloadResults",
    "OpenAIChat",
    "OpenAIEmbedder",
    "OpenAIResponses",
    "Operations",
    "OutcomeLost",
    "ParallelAgent",
    "PlanExecuteAgent",
    "Price",
    "ProviderBlock",
    "Quirks",
    "RateLimit",
    "Reasoning",
    "RecordedRequest",
    "Redact",
    "Reject",
    "ReplyLost",
    "RequestFailed",
    "Result",
    "Retry",
    "RetryModel",
    "Run",
    "RunCancelled",
    "RunInfo",
    "RunNotFound",
    "RunPaused",
    "RunSummary",
    "Runnable",
    "Runner",
    "Sandbox",
    "Schedule",
    "SequentialAgent",
    "SessionBusy",
    "SessionSummary",
    "Skills",
    "StepFailed",
    "StoreError",
    "StoredValue",
    "Stream",
    "StreamCopy",
    "Summarize",
    "Supervisor",
    "TenantModels",
    "Text",
    "Tool",
    "ToolBroker",
    "ToolCall",
    "ToolError",
    "ToolGrant",
    "ToolOptions",
    "ToolResult",
    "ToolSearch",
    "ToolSpec",
    "ToolUse",
    "ToolsNode",
    "Toolset",
    "UnstorableValue",
    "Usage",
    "Workflow",
    "WrapUp",
    "break_loop",
    "exit_flow",
    "mermaid",
    "python_tool",
    "register_joiner",
    "register_merger",
    "shell_tool",
    "tool",
    "transfer_to_parent",
]

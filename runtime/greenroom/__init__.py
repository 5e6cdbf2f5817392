"""Durable trees of LLM agents on Ray."""

from greenroom.agents.agent import Agent
from greenroom.agents.base import AgentTool, BaseAgent
from greenroom.agents.flow import FlowAgent
from greenroom.agents.middleware.base import Middleware
from greenroom.components.models.base import ChatModel
from greenroom.components.models.openai_chat import OpenAIChat
from greenroom.components.models.openai_embedder import OpenAIEmbedder
from greenroom.components.models.openai_responses import OpenAIResponses
from greenroom.components.prompts.chat_template import ChatTemplate
from greenroom.components.tools.base import Tool, ToolError, ToolOptions
from greenroom.components.tools.function import tool
from greenroom.components.tools.shell import python_tool, shell_tool
from greenroom.compose.chain import Chain
from greenroom.compose.drawing import mermaid
from greenroom.compose.graph import Graph
from greenroom.compose.plan import END, START
from greenroom.compose.runnable import Runnable
from greenroom.compose.tools_node import ToolsNode
from greenroom.compose.workflow import Workflow
from greenroom.core.callbacks import Callback, RunInfo, StreamCopy
from greenroom.core.context import Context
from greenroom.core.joins import register_joiner, register_merger
from greenroom.core.journal import StoredValue
from greenroom.core.streams import Stream
from greenroom.runner.operations import Operations
from greenroom.runner.result import Result, RunSummary
from greenroom.runner.run import Run
from greenroom.runner.runner import Runner
from greenroom.schema.chunks import Chunk
from greenroom.schema.documents import Document
from greenroom.schema.errors import (
    Conflict,
    DeadlinePassed,
    DefinitionError,
    Expired,
    Failure,
    GreenroomError,
    HostError,
    InvalidAnswer,
    InvalidInput,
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
    File,
    Image,
    Message,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from greenroom.schema.usage import Limits, Usage

__all__ = [
    "END",
    "START",
    "Agent",
    "AgentTool",
    "Approve",
    "Audio",
    "BaseAgent",
    "Callback",
    "Chain",
    "ChatModel",
    "ChatTemplate",
    "Chunk",
    "Completed",
    "CompositeInterrupt",
    "Conflict",
    "Context",
    "DeadlinePassed",
    "DefinitionError",
    "Document",
    "Event",
    "Expired",
    "Failure",
    "File",
    "FlowAgent",
    "Graph",
    "GreenroomError",
    "HostError",
    "Image",
    "Interrupt",
    "InvalidAnswer",
    "InvalidInput",
    "LimitReached",
    "Limits",
    "Message",
    "Middleware",
    "Misfit",
    "ModelError",
    "ModelUnavailable",
    "NeedsRunner",
    "OpenAIChat",
    "OpenAIEmbedder",
    "OpenAIResponses",
    "Operations",
    "ProviderBlock",
    "Reasoning",
    "Reject",
    "ReplyLost",
    "Result",
    "Retry",
    "Run",
    "RunCancelled",
    "RunInfo",
    "RunNotFound",
    "RunPaused",
    "RunSummary",
    "Runnable",
    "Runner",
    "SessionBusy",
    "StepFailed",
    "StoreError",
    "StoredValue",
    "Stream",
    "StreamCopy",
    "Text",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolOptions",
    "ToolResult",
    "ToolsNode",
    "UnstorableValue",
    "Usage",
    "Workflow",
    "mermaid",
    "python_tool",
    "register_joiner",
    "register_merger",
    "shell_tool",
    "tool",
]

"""The public names are fixed, and the API reference lists exactly those."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import greenroom

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = (DOCS / "api.md").read_text()
MODULES = [
    "greenroom",
    "greenroom.cli",
    "greenroom.components.retrieval",
    "greenroom.observability",
    "greenroom.server",
    "greenroom.testing",
]
NAMES = """
Agent AgentSetup AgentTool AgentsMd AnthropicChat Approve Audio AuditLog BaseAgent BrokerTools Callback Chain Chat
ChatModel ChatRequest ChatTemplate Child Chunk ClearResults Comparison Completed CompositeInterrupt Conflict Context
ContextOverflow DeadlinePassed Decision DeepAgent DefinitionError Document END Event Expired Failover Failure File
FileError FileMissing FileTools GeminiChat Graph GreenroomError HostError Image Interrupt InvalidAnswer InvalidInput Job
JobHalted JobItem JobReport JobSummary LimitReached Limits LoopAgent MCPServer MCPUnavailable Memory Message Middleware
Misfit ModelError ModelProfile ModelRequest ModelUnavailable NeedsRunner NoticeLoops OffloadResults OpenAIChat
OpenAIEmbedder OpenAIResponses Operations OutcomeLost ParallelAgent PlanExecuteAgent Price ProviderBlock Quirks
RateLimit Reasoning RecordedRequest Redact Reject ReplyLost RequestFailed Result Retry RetryModel Run RunCancelled
RunInfo RunNotFound RunPaused RunSummary Runnable Runner START Sandbox Schedule SequentialAgent SessionBusy
SessionSummary Skills StepFailed StoreError StoredValue Stream StreamCopy Summarize Supervisor TenantModels Text Tool
ToolBroker ToolCall ToolError ToolGrant ToolOptions ToolResult ToolSearch ToolSpec ToolUse ToolsNode Toolset
UnstorableValue Usage Workflow WrapUp break_loop exit_flow mermaid python_tool
register_joiner register_merger shell_tool tool transfer_to_parent
"""
TESTING_NAMES = """
Attempts Clock CrashReport Drop Finish HttpError KeepAlive Raw ReceivedRequest Reply ScriptedModel ScriptedServer
StoreContract Truncate Wait call check_crashes
"""


def listed(module):
    """Each name in the module's section, with the parameters shown for it."""
    section = REFERENCE.split(f"\n## `{module}`\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\w+)(.*?)` \|", section, re.MULTILINE)


def test_the_names_are_pinned():
    assert sorted(greenroom.__all__) == sorted(NAMES.split())
    assert sorted(import_module("greenroom.testing").__all__) == sorted(TESTING_NAMES.split())


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_lists_exactly_the_public_names(module):
    assert sorted(name for name, _ in listed(module)) == sorted(import_module(module).__all__)


def test_each_name_is_shown_on_its_page():
    rows = re.findall(r"^\| `(\w+).*\]\((\S+\.md)\) \|", REFERENCE, re.MULTILINE)
    assert len(rows) > len(greenroom.__all__)
    assert [name for name, page in rows if not re.search(rf"\b{name}\b", (DOCS / page).read_text())] == []


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_shows_real_parameters(module):
    for name, shown in listed(module):
        value = getattr(import_module(module), name)
        if shown:
            real = inspect.signature(greenroom.ToolOptions if value is greenroom.tool else value).parameters
            assert set(re.findall(r"\w+", shown)) - {"function"} <= set(real), name

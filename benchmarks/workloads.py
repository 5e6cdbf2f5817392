"""What is measured. The server plays these agents, and each system builds them in its own way."""

import asyncio
import math
import secrets
from dataclasses import dataclass, replace
from typing import Literal

PROMPT = "Please begin."
RESULT_MARK = "result:"
CHAIN_NODES = 100
LAST_WORD = "end "
TOOL_SECONDS = 0.5


@dataclass(frozen=True)
class AgentPlan:
    """For each prompt: `turns` of `width` parallel calls, to `delegate` or else `fetch`, then an answer.

    A reply begins after `delay` seconds. With a `pace`, its chunks are packets, that many seconds apart.
    With `specialists`, each of a turn's calls goes to a copy of `delegate` under a name of its own.
    """

    name: str
    turns: int = 0
    width: int = 1
    words: int = 50
    delegate: "AgentPlan | None" = None
    delay: float = 0
    pace: float = 0
    specialists: bool = False

    @property
    def callees(self) -> list[str]:
        """The tool that each of a turn's calls goes to."""
        name = self.delegate.name if self.delegate else "fetch"
        return [f"{name}{index}" if self.specialists else name for index in range(self.width)]

    @property
    def answer(self) -> list[str]:
        return [*(f"w{number} " for number in range(self.words - 1)), LAST_WORD]

    @property
    def model_calls(self) -> int:
        return self.turns + 1 + (self.turns * self.width * self.delegate.model_calls if self.delegate else 0)

    @property
    def streamed_words(self) -> int:
        return self.words + (self.turns * self.width * self.delegate.streamed_words if self.delegate else 0)

    def base_url(self, server: str) -> str:
        return f"{server}/{self.name}/v1"


async def fetch(key: int) -> str:
    """Read a record."""
    # Distinct results, so that no store can keep just one.
    return RESULT_MARK + secrets.token_urlsafe(768)[len(RESULT_MARK) :]


async def slow_fetch(key: int) -> str:
    """Read a record from far away."""
    await asyncio.sleep(TOOL_SECONDS)
    return await fetch(key)


Unit = Literal["ms", "s", "runs/s", "words/s", "nodes/s", "rows/s", "KB", "MB", "ms of CPU", "µs of CPU", "ms added"]
# A way in which Greenroom is set up. The peers have only the plain one.
Variant = Literal["plain", "slow tool", "timed tool", "deep agent", "redact", "rest", "idempotent"]


@dataclass(frozen=True)
class Workload:
    """One measure, and the systems that take it. With no `agent`, it is a chain of CHAIN_NODES trivial nodes.

    `size` is how many runs work at once, how many turns a session has, or how many rows a job has.
    `script` is the module that measures it. Sizes and long waits are measured `once`, whatever the number of rounds.
    """

    agent: AgentPlan | None
    unit: Unit
    systems: tuple[str, ...] = ("greenroom",)
    size: int = 1
    variant: Variant = "plain"
    stored: bool = True
    script: str = "measure"
    once: bool = False


_DURABLE = "greenroom", "greenroom-local", "langgraph"
_STREAMING = *_DURABLE, "openai-agents", "pydantic-ai", "bare"
_ALL = *_STREAMING, "dbos"
_REACT = AgentPlan("react", turns=10)
_WRITER = AgentPlan("writer", words=5000)
_CLERK = AgentPlan("clerk", turns=1)
SLOW = AgentPlan("slow", turns=10, delay=5)
_LEAD = AgentPlan("lead", turns=1, width=4, delegate=AgentPlan("worker", turns=3))
_TEAM = AgentPlan("team", turns=1, width=20, delegate=_CLERK, specialists=True)
ROW = AgentPlan("row")
"""A job's agent: one call, which turns `row_prompt` into `row_answer`."""

WORKLOADS = {
    "react-alone": Workload(_REACT, "ms", _ALL),
    "react": Workload(_REACT, "runs/s", _ALL, 50),
    "deep": Workload(_LEAD, "runs/s", _ALL, 50),
    "stream": Workload(_WRITER, "words/s", _STREAMING),
    "stream-nested": Workload(AgentPlan("editor", turns=1, delegate=_WRITER), "words/s", _STREAMING),
    "paced-words": Workload(AgentPlan("talker", words=150, pace=0.02), "µs of CPU", ("greenroom", "bare"), 200),
    "slow-tool": Workload(_CLERK, "runs/s", size=100, variant="slow tool"),
    "timed-tool": Workload(_CLERK, "runs/s", size=100, variant="timed tool"),
    "react-cpu": Workload(_REACT, "ms of CPU", size=50),
    "deep-agent-cpu": Workload(_REACT, "ms of CPU", size=50, variant="deep agent"),
    "redact-cpu": Workload(_REACT, "ms of CPU", size=50, variant="redact"),
    "rest-cpu": Workload(_REACT, "ms of CPU", size=50, variant="rest"),
    "long-session": Workload(_CLERK, "ms added", ("greenroom", "bare"), 300),
    # With no store there is no Runner, and so no Ray.
    "graph": Workload(None, "nodes/s", ("greenroom-local", "langgraph"), stored=False),
    "graph-stored": Workload(None, "nodes/s", _DURABLE),
    "graph-idempotent": Workload(None, "nodes/s", (*_DURABLE, "bare"), variant="idempotent"),
    "storage": Workload(_CLERK, "KB", ("greenroom", "langgraph"), 200, once=True),
    "storage-short": Workload(_CLERK, "KB", size=20, once=True),
    "slow-model": Workload(SLOW, "s", size=1000, once=True),
    "job-speed": Workload(ROW, "rows/s", ("greenroom", "ray-data", "ray-data-aiohttp"), 15_000, script="measure_job"),
    "job-memory": Workload(ROW, "MB", size=100_000, script="measure_job", once=True),
    "job-memory-short": Workload(ROW, "MB", size=10_000, script="measure_job", once=True),
    "ray-init": Workload(None, "s", script="measure_start"),
    "cold-start": Workload(_REACT, "s", script="measure_start"),
    "specialists": Workload(_TEAM, "s", script="measure_start"),
    "command": Workload(_CLERK, "s", ("greenroom", "greenroom-local"), script="measure_command"),
}
# What a workload also gives: by measure, that workload and the unit.
BY_PRODUCTS = {
    "react-runner-cpu": ("react", "ms a run"),
    "job-runner-cpu": ("job-speed", "ms a row"),
    "specialists-memory": ("specialists", "MB"),
}


def scaled(name: str, scale: float) -> Workload:
    return replace(WORKLOADS[name], size=math.ceil(WORKLOADS[name].size * scale))


def row_prompt(number: int) -> str:
    return f"Row {number:08}."


def row_answer(number: int) -> str:
    return f"Answer {number:08}."


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"Wrong {what}: {found!r:.200}, not {wanted!r:.200}")

"""What is measured. The server plays these agents, and each system builds them in its own way."""

import secrets
from dataclasses import dataclass
from typing import Literal

PROMPT = "Please begin."
RESULT_MARK = "result:"
CHAIN_NODES = 100
LAST_WORD = "end "


@dataclass(frozen=True)
class AgentPlan:
    """For each prompt: `turns` of `width` parallel calls, to `delegate` or else `fetch`, then an answer."""

    name: str
    turns: int = 0
    width: int = 1
    words: int = 50
    delegate: "AgentPlan | None" = None
    delay: float = 0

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


@dataclass(frozen=True)
class Workload:
    """With no `agent`, it is a chain of CHAIN_NODES trivial nodes, with a store or without."""

    agent: AgentPlan | None
    unit: Literal["ms", "runs/s", "words/s", "nodes/s", "KB", "s"]
    stored: bool = True
    concurrency: int = 1
    session_turns: int = 0


_REACT = AgentPlan("react", turns=10)
_WRITER = AgentPlan("writer", words=5000)
_CLERK = AgentPlan("clerk", turns=1)
SLOW = AgentPlan("slow", turns=10, delay=5)
ROW = AgentPlan("row")
"""A job's agent: one call, which turns `row_prompt` into `row_answer`."""

WORKLOADS = {
    "react-alone": Workload(_REACT, "ms"),
    "react": Workload(_REACT, "runs/s", concurrency=50),
    "deep": Workload(
        AgentPlan("lead", turns=1, width=4, delegate=AgentPlan("worker", turns=3)), "runs/s", concurrency=50
    ),
    "stream": Workload(_WRITER, "words/s"),
    "stream-nested": Workload(AgentPlan("editor", turns=1, delegate=_WRITER), "words/s"),
    "graph": Workload(None, "nodes/s", stored=False),
    "graph-stored": Workload(None, "nodes/s"),
    "storage": Workload(_CLERK, "KB", session_turns=200),
    "storage-short": Workload(_CLERK, "KB", session_turns=20),
    "slow-model": Workload(SLOW, "s", concurrency=1000),
}


def row_prompt(number: int) -> str:
    return f"Row {number:08}."


def row_answer(number: int) -> str:
    return f"Answer {number:08}."


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"Wrong {what}: {found!r:.200}, not {wanted!r:.200}")

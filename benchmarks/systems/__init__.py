"""The systems under test. To add one, write a module with an `open_agent`, and list it here.

`open_agent(plan, server, folder, **options)` is an async context manager that yields an `Ask`. Whatever the
system stores goes in `folder`. A system with a store also has `open_chain(folder or None, **options)`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Outcome(NamedTuple):
    output: str
    streamed: list[str]
    """The text that reached the caller as events, from every depth."""


Ask = Callable[[str, str | None], Awaitable[Outcome]]
"""Run one prompt, in a session or in none."""


@dataclass(frozen=True)
class System:
    module: str
    options: dict[str, str] = field(default_factory=dict)
    has_store: bool = True


BASELINE = "langgraph"
SYSTEMS = {
    "greenroom": System("with_greenroom", {"host": "ray"}),
    "greenroom-local": System("with_greenroom", {"host": "local"}),
    "langgraph": System("with_langgraph"),
    "openai-agents": System("with_openai_agents", has_store=False),
    "pydantic-ai": System("with_pydantic_ai", has_store=False),
    "bare": System("bare_loop", has_store=False),
}

"""The systems under test. To add one, write a module with an `open_agent`, and list it here.

`open_agent(plan, server, folder, **options)` is an async context manager that yields an `Ask`. Whatever the
system stores goes in `folder`. A system with a store also has `open_chain(folder or None, **options)`.
One that runs jobs has `open_job(server, folder, **options)`, which yields a `RunJob`. Each workload names its systems.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import NamedTuple


class Outcome(NamedTuple):
    output: str
    streamed: list[str]
    """The text that reached the caller as events, from every depth."""


Ask = Callable[[str, str | None], Awaitable[Outcome]]
"""Run one prompt, in a session or in none."""
RunJob = Callable[[int], AsyncIterator[tuple[int, str]]]
"""Run that many rows, and give each one's number and answer."""


@dataclass(frozen=True)
class System:
    module: str
    options: dict[str, str] = field(default_factory=dict)
    has_store: bool = True
    streams: bool = True
    on_ray: bool = False

    def load(self) -> ModuleType:
        return import_module(f"{__package__}.{self.module}")


SYSTEMS = {
    "greenroom": System("with_greenroom", {"host": "ray"}, on_ray=True),
    "greenroom-local": System("with_greenroom", {"host": "local"}),
    "dbos": System("with_dbos", streams=False),
    "ray-data": System("with_ray_data", {"client": "openai"}, on_ray=True),
    "ray-data-aiohttp": System("with_ray_data", {"client": "aiohttp"}, on_ray=True),
    "langgraph": System("with_langgraph"),
    "openai-agents": System("with_openai_agents", has_store=False),
    "pydantic-ai": System("with_pydantic_ai", has_store=False),
    "bare": System("bare_loop", has_store=False),
}

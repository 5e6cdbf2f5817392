"""A whole program, drawn from a seed: its root, and how it is used."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.simulation import agents, children, functions, graphs
from benchmarks.simulation.parts import Maker, Part
from benchmarks.simulation.world import World, mix
from greenroom import Agent, Runnable

_RECIPES = functions.RECIPES | graphs.RECIPES | agents.RECIPES | children.RECIPES
_OPTIONS = """
approvals asking audit breakpoints budgets edits fallbacks forks hooks joins loops questions redaction sessions
summaries threads ticks
"""
FEATURES = sorted({*_RECIPES, *_OPTIONS.split()} - {"effect", "sequence", "agent"})


@dataclass(frozen=True)
class Program:
    """`inputs` has the text of each turn. With a `budget` the runs start with that many model and tool calls.

    Before the turns, a schedule starts a run at each of `ticks` ticks.
    """

    part: Part
    root: Runnable[Any, Any]
    world: World
    inputs: list[str]
    budget: int | None
    forks: bool
    ticks: int
    features: set[str]

    @property
    def converses(self) -> bool:
        return isinstance(self.root, Agent)

    @property
    def can_be_steered(self) -> bool:
        """Steering can make a summary take the latest results, which are all that tell a model how far it is."""
        return self.converses and "summaries" not in self.part.about

    def describe(self) -> Iterator[str]:
        budget = f", a budget of {self.budget} calls that is doubled when spent" if self.budget else ""
        yield f"{self.ticks} ticks, {len(self.inputs)} turns{budget}{', then a fork of the last' * self.forks}, of:"
        yield from self.part.describe("  ")


def generate(seed: int, without: Collection[str]) -> Program:
    maker = Maker(random := Random(seed), _RECIPES, without)
    part = maker.part(random.choice([1, 2, 2, 3, 3]), "graph", "agent", "team")
    turns = random.randint(2, 3) if len(list(part.walk())) < 8 and maker.maybe("sessions", 0.4) else 1
    inputs = [mix(f"turn{number}", mix(f"seed{seed}_{number}")) for number in range(turns)]
    budget = random.randint(1, 4) if maker.maybe("budgets", 0.15) else None
    forks = maker.maybe("forks", 0.15)
    ticks = random.randint(1, 2) if len(list(part.walk())) < 8 and maker.maybe("ticks", 0.12) else 0
    return Program(part, part.runnable(), maker.world, inputs, budget, forks, ticks, maker.used)

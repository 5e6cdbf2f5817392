"""What programs are made of. Each part is real Greenroom code, beside plain Python that says what it must do."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from random import Random
from typing import Any, Literal

from benchmarks.simulation.world import World
from greenroom import END, START, Graph, Runnable

Family = Literal["function", "graph", "agent", "team"]
# Takes a part's input, adds the labels of its effects to the list, and gives its output.
Oracle = Callable[[str, list[str]], str]


@dataclass(frozen=True)
class Part:
    """A function, graph or agent from text to text."""

    name: str
    about: str
    component: Any
    expect: Oracle
    children: Sequence["Part"] = ()
    idempotent: bool = False

    @property
    def is_function(self) -> bool:
        return not isinstance(self.component, Runnable)

    def add_to(self, graph: Graph[Any, Any], **options: Any) -> str:
        if self.idempotent:
            options["idempotent"] = True
        graph.add_node(self.name, self.component, **options)
        return self.name

    def runnable(self) -> Runnable[Any, Any]:
        if isinstance(self.component, Runnable):
            return self.component
        graph = Graph(str, str, name=f"just_{self.name}")
        return link(graph, START, self.add_to(graph), END).compile()

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def describe(self, indent: str = "") -> Iterator[str]:
        yield f"{indent}{self.name}: {self.about}"
        for child in self.children:
            yield from child.describe(f"{indent}  ")


@dataclass(frozen=True)
class Recipe:
    """One kind of part. A `leaf` has no parts in it."""

    family: Family
    make: Callable[["Maker", str, int], Part]
    weight: float = 1
    leaf: bool = False


class Maker:
    """Draws the parts of one program."""

    def __init__(self, random: Random, recipes: Mapping[str, Recipe], without: Collection[str]) -> None:
        self.random, self.world = random, World()
        self.used: set[str] = set()
        self._recipes, self._without, self._numbers = recipes, without, count(1)

    def maybe(self, feature: str, chance: float) -> bool:
        if chosen := self.random.random() < chance and feature not in self._without:
            self.used.add(feature)
        return chosen

    def name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def part(self, depth: int, *families: Family) -> Part:
        """A part with about `depth` levels below it. The basic kind of each family cannot be switched off."""
        fitting = {
            kind: recipe
            for kind, recipe in self._recipes.items()
            if kind not in self._without
            and (recipe.family in families if families else depth > 0 or recipe.leaf)
            and (depth > 0 or recipe.leaf or kind == "agent")
        }
        (kind,) = self.random.choices(list(fitting), [recipe.weight for recipe in fitting.values()])
        self.used.add(kind)
        return fitting[kind].make(self, self.name(kind), depth - 1)

    def parts(self, least: int, most: int, depth: int, *families: Family) -> list[Part]:
        return [self.part(depth, *families) for _ in range(self.random.randint(least, most))]


def link(graph: Graph[Any, Any], *nodes: str) -> Graph[Any, Any]:
    for source, target in pairwise(nodes):
        graph.add_edge(source, target)
    return graph


def in_turn(parts: Sequence[Part], text: str, effects: list[str]) -> str:
    for part in parts:
        text = part.expect(text, effects)
    return text


def noted(label: str, effects: list[str]) -> str:
    effects.append(label)
    return label

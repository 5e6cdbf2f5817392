"""A graph or an agent tree as boxes and arrows, and as Mermaid."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, runtime_checkable

from greenroom.components.tools.base import Tool
from greenroom.compose.run.graph import CompiledGraph
from greenroom.compose.run.scheduler import END, START
from greenroom.compose.runnable import Runnable, RunnableTool
from greenroom.compose.tools.node import ToolDiscovery, ToolsNode
from greenroom.core.codec import Codec
from greenroom.core.placement import Definition

_SHAPES = {"agent": '(["{}"])', "tool": '[/"{}"/]', "model": '{{{{"{}"}}}}', "terminal": '(("{}"))'}
_ARROWS = {"flow": "-->", "branch": "-.->", "data": "--o", "uses": "---"}


@dataclass(slots=True)
class Box:
    """One node, agent or tool in a drawing. A box of kind "graph" holds those that name it as their `parent`.

    Inside a compiled graph, `takes` and `gives` are the names of its types.
    """

    id: str
    label: str
    kind: str
    parent: str | None
    takes: str = ""
    gives: str = ""


@dataclass(frozen=True, slots=True)
class Arrow:
    """A link between two boxes in a drawing."""

    source: str
    target: str
    kind: Literal["flow", "branch", "data", "uses"]
    label: str = ""


@runtime_checkable
class Ordered(Protocol):
    """An agent that runs others in a set order."""

    subagents: Sequence[Runnable[Any, Any]]

    def order(self) -> Iterable[Arrow]:
        """Its arrows, between the names of its agents, START and END."""


@dataclass
class Outline:
    """A drawing of a graph or an agent tree, as boxes and arrows."""

    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)

    @classmethod
    def of(cls, root: Runnable[Any, Any]) -> "Outline":
        outline = cls()
        outline._add(root, root.name, None, {})
        return outline

    def _add(self, definition: Definition, label: str, parent: str | None, drawn: dict[int, str]) -> str:
        if isinstance(definition, RunnableTool):
            return drawn.get(id(definition.runnable)) or self._add(definition.runnable, label, parent, drawn)
        kind = definition.kind if isinstance(definition, Runnable) else "tool"
        box = drawn[id(definition)] = self._box(label, "graph" if isinstance(definition, Ordered) else kind, parent)
        if isinstance(definition, Ordered):
            boxes = self._add_nodes({each.name: each for each in definition.subagents}, box, drawn)
            self.arrows += [replace(a, source=boxes[a.source], target=boxes[a.target]) for a in definition.order()]
            return box
        if isinstance(definition, CompiledGraph):
            self._add_graph(definition, box, drawn)
            return box
        for part in _parts_worth_a_box(definition):
            target = drawn.get(id(part)) or self._add(part, part.name, parent, drawn)
            gated = isinstance(part, Tool) and part.options.approval is not False
            self.arrows.append(Arrow(box, target, "uses", "approval" if gated else ""))
        return box

    def _add_nodes(self, nodes: Mapping[str, Definition], parent: str, drawn: dict[int, str]) -> dict[str, str]:
        """The id of each node's box, between those of START and END."""
        boxes = {START: self._box(START, "terminal", parent)}
        boxes |= {name: self._add(node, name, parent, drawn) for name, node in nodes.items()}
        return boxes | {END: self._box(END, "terminal", parent)}

    def _add_graph(self, graph: CompiledGraph[Any, Any], parent: str, drawn: dict[int, str]) -> None:
        nodes = {name: node.runnable for name, node in graph.nodes.items() if node.runnable}
        boxes = self._add_nodes(nodes, parent, drawn)
        types = {boxes[name]: (_takes(each), _type(each.reply_codec)) for name, each in nodes.items()}
        types |= {boxes[START]: ("", _type(graph.request_codec)), boxes[END]: (_type(graph.reply_codec), "")}
        for box in self.boxes:
            box.takes, box.gives = types.get(box.id, (box.takes, box.gives))
        for edge in graph.edges:
            certain = edge.target in graph.nodes[edge.source].targets
            kind: Any = "data" if not edge.triggers else "flow" if certain else "branch"
            label = ", ".join(".".join(each.target) for each in edge.fields if each.target)
            self.arrows.append(Arrow(boxes[edge.source], boxes[edge.target], kind, label))

    def _box(self, label: str, kind: str, parent: str | None) -> str:
        self.boxes.append(Box(f"n{len(self.boxes)}", label, kind, parent))
        return self.boxes[-1].id


def _takes(node: Runnable[Any, Any]) -> str:
    return "messages" if node.kind in ("agent", "model") else _type(node.request_codec)


def _type(codec: Codec[Any]) -> str:
    """Without the modules of its classes."""
    return re.sub(r"(?:[\w<>]+\.)+(?=\w)", "", codec.name)


def _parts_worth_a_box(definition: Definition) -> list[Definition]:
    """A ToolsNode, or a function inside a node's wrapper, would only repeat the box around it."""
    parts: list[Definition] = []
    for part in definition.parts():
        plain = isinstance(part, ToolsNode | ToolDiscovery) or (isinstance(part, Runnable) and part.kind == "node")
        parts += _parts_worth_a_box(part) if plain else [part]
    return parts


def mermaid(root: Runnable[Any, Any]) -> str:
    """Dotted arrows are branches, and arrows that end in a circle carry only data."""
    outline = Outline.of(root)

    def boxes_in(parent: str | None, indent: str) -> list[str]:
        lines = []
        for box in (each for each in outline.boxes if each.parent == parent):
            if box.kind == "graph":
                inside = boxes_in(box.id, indent + "  ")
                lines += [f'{indent}subgraph {box.id}["{_text(box.label)}"]', *inside, f"{indent}end"]
            else:
                lines.append(indent + box.id + _SHAPES.get(box.kind, '["{}"]').format(_text(box.label)))
        return lines

    arrows = [
        f"  {each.source} {_ARROWS[each.kind]}" + (f'|"{_text(each.label)}"|' if each.label else "") + f" {each.target}"
        for each in outline.arrows
    ]
    return "\n".join(["flowchart TD", *boxes_in(None, "  "), *arrows])


def _text(label: str) -> str:
    """Entity codes keep a name from being read as Mermaid or HTML."""
    return re.sub(r"[^\w .,-]", lambda match: f"#{ord(match[0])};", label)

"""A run as a tree of agents and tools that fits the terminal."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from greenroom.cli.plans import Todo, plan_in, plan_lines
from greenroom.cli.wording import arguments_of, awaited, harmless, one_line, prose, source_of
from greenroom.core.addresses import name_of
from greenroom.schema.events import Event

State = Literal["working", "done", "paused", "waiting", "failed", "stopped"]
MAX_FINISHED_NODES = 200
MAX_TEXT = 4000
MAX_DETAIL = 300
_SPEECH_LINES = 3
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MARKS = {"done": ("✓", "green"), "paused": ("?", "bold yellow"), "failed": ("✗", "red"), "stopped": ("■", "magenta")}
_MARKS["waiting"] = "…", "cyan"
_ENDINGS: dict[str, State] = {"completed": "done", "paused": "paused", "failed": "failed"}
_CHILD_STATES: dict[str, State] = _ENDINGS | {"running": "working", "waiting": "waiting"}


@dataclass(eq=False)
class _Node:
    address: str
    parent: "_Node | None"
    is_speech: bool = False
    state: State = "working"
    arguments: str = ""
    outcome: str = ""
    text: str = ""
    plan: list[Todo] = field(default_factory=list)
    wrote_plan: bool = False
    children: dict[str, "_Node"] = field(default_factory=dict)


class RunTree:
    def __init__(self) -> None:
        self._top = _Node("", None)
        self._nodes: dict[str, _Node] = {}
        self._finished: dict[str, None] = {}
        self._forgotten = 0

    def take(self, event: Event) -> None:
        node = self._node(source_of(event))
        match event.type:
            case "started":
                node.is_speech, node.state, node.outcome = event.kind == "model", "working", ""
            case "text":
                node.is_speech, node.text = True, (node.text + event.text)[-MAX_TEXT:]
            case "reasoning":
                node.is_speech, node.outcome = True, "thinking"
            case "retracted":
                node.is_speech, node.text, node.outcome = True, "", ""
            case "message":
                node.is_speech, node.state = True, "done"
                # An agent's last reply is shown as its result.
                if not (event.message.tool_calls and node.text.strip()):
                    self._remove(node)
            case "tool_call":
                node.state, node.outcome = "working", ""
                node.arguments = one_line(arguments_of(event.arguments), MAX_DETAIL)
            case "tool_result" if node.wrote_plan and not event.result.is_error and not node.children:
                # The plan is shown in its place.
                self._remove(node)
            case "tool_result":
                node.state = "failed" if event.result.is_error else "done"
                node.outcome = one_line(event.result.text, MAX_DETAIL)
            case "interrupt":
                node.state = "paused"
                if event.interrupt.kind == "approval":
                    node.arguments = one_line(arguments_of(event.interrupt.info["arguments"]), MAX_DETAIL)
            case "custom" if (plan := plan_in(event.data)) is not None:
                owner = self._owner(node)
                owner.plan, node.wrote_plan = plan, owner is not node
            case "custom":
                node.outcome = one_line(prose(event.data), MAX_DETAIL)
            case "waiting":
                node.state, node.outcome = "waiting", f"waits {awaited(event.name, event.until, event.children)}"
            case "child":
                node.state, node.outcome = _CHILD_STATES.get(event.status, "stopped"), f"run {event.run_id}"
            case "finished" if event.outcome == "paused" and node.state == "waiting":
                pass
            case "finished":
                node.state = event.outcome
            case "end":
                node.state = _ENDINGS.get(event.status, "stopped")
                self.stop()
        self._bound(node)

    def stop(self) -> None:
        for node in self._nodes.values():
            if node.state == "working":
                node.state = "stopped"

    def _node(self, address: str) -> _Node:
        if address not in self._nodes:
            above = address
            while above and above not in self._nodes:
                above = above.rpartition("/")[0]
            parent = self._nodes.get(above, self._top)
            self._nodes[address] = parent.children[address] = _Node(address, parent)
        return self._nodes[address]

    def _owner(self, node: _Node) -> _Node:
        """The agent that called this tool, or else the node itself."""
        above = node.address.rpartition("/")[0]
        return self._nodes.get(above.rpartition("/")[0], node) if name_of(above) == "tools" else node

    def _remove(self, node: _Node) -> int:
        removed = 1 + sum(map(self._remove, list(node.children.values())))
        assert node.parent is not None
        del node.parent.children[node.address], self._nodes[node.address]
        self._finished.pop(node.address, None)
        return removed

    def _bound(self, changed: _Node) -> None:
        self._finished.pop(changed.address, None)
        if changed.state in ("done", "failed") and changed.address in self._nodes:
            self._finished[changed.address] = None
        if len(self._finished) > MAX_FINISHED_NODES:
            self._forgotten += self._remove(self._nodes[next(iter(self._finished))])

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        room = max(console.height - 3, 2)
        rows = [row for root in self._top.children.values() for row in self._rows(console, root, "", "", room)]
        # What has finished gives way first, oldest first. Then the rest is cut from the bottom.
        finished = [index for index, (node, _) in enumerate(rows) if index and node.state in ("done", "failed")]
        dropped = set(finished[: max(len(rows) - room, 0)])
        lines = [line for index, (_, line) in enumerate(rows) if index not in dropped][:room]
        if hidden := len(rows) - len(lines) + self._forgotten:
            lines.append(Text(f"… and {hidden:,} more", "dim"))
        for line in lines:
            line.truncate(options.max_width, overflow="ellipsis")
        yield Text("\n").join(lines)

    def _rows(self, console: Console, node: _Node, lead: str, indent: str, room: int) -> Iterator[tuple[_Node, Text]]:
        if node.is_speech and node.text.strip():
            is_roots = node.state == "working" and node.parent is not None and node.parent.parent is self._top
            lines = list(Text(harmless(node.text.strip()), "italic").wrap(console, max(console.width - len(lead), 8)))
            for index, line in enumerate(lines[-max(room // 2 if is_roots else 0, _SPEECH_LINES) :]):
                yield node, Text.assemble((indent if index else lead, "dim"), line)
            return
        yield node, Text.assemble((lead, "dim"), _label(node, console.width - len(lead)))
        # The root's plan never gives way.
        holder = self._top if node.parent is self._top else node
        for line in plan_lines(node.plan, room // 2):
            yield holder, Text.assemble((indent + ("│  " if node.children else "   "), "dim"), line)
        for position, child in enumerate(_in_order(node.children.values()), 1):
            branch, trunk = ("└─ ", "   ") if position == len(node.children) else ("├─ ", "│  ")
            yield from self._rows(console, child, indent + branch, indent + trunk, room)


def _in_order(nodes: Iterable[_Node]) -> Iterator[_Node]:
    """The calls of one reply keep its order, whichever of them started first."""

    def reply(node: _Node) -> str:
        above = node.address.rpartition("/")[0]
        return above if name_of(above) == "tools" else node.address

    for _, calls in groupby(nodes, reply):
        yield from sorted(calls, key=lambda call: int(call.address.rpartition("/")[2].partition("#")[2] or 0))


def _label(node: _Node, width: int) -> Text:
    mark = _MARKS.get(node.state) or (_SPINNER[int(time.monotonic() * 10) % len(_SPINNER)], "cyan")
    if node.is_speech:
        return Text.assemble(mark, " ", (node.outcome or "model", "dim"))
    label = Text.assemble(mark, " ", (one_line(name_of(node.address)), "bold"), (node.arguments, "dim"))
    if node.outcome:
        label.truncate(max(width // 2, width - len(node.outcome) - 3), overflow="ellipsis")
        label.append(" → ", "dim").append(node.outcome, "red" if node.state == "failed" else "")
    return label

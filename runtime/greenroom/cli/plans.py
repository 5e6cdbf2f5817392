"""An agent's to-do list, as its events carry it."""

from typing import Any, NamedTuple

from rich.text import Text

from greenroom.cli.wording import one_line

MAX_TODO = 200
_LOOKS = {"pending": ("[ ]", ""), "in_progress": ("[>]", "bold cyan"), "done": ("[x]", "dim green")}


class Todo(NamedTuple):
    text: str
    status: str

    def line(self) -> Text:
        mark, style = _LOOKS[self.status]
        return Text(f"{mark} {one_line(self.text, MAX_TODO)}", style)


def plan_in(data: Any) -> list[Todo] | None:
    """Any tool may emit anything, so only the exact shape counts as a plan."""
    if not isinstance(data, dict) or not isinstance(items := data.get("todos"), list):
        return None
    plan = []
    for item in items:
        match item:
            case {"text": str(text), "status": str(status)} if status in _LOOKS:
                plan.append(Todo(text, status))
            case _:
                return None
    return plan


def progress(plan: list[Todo]) -> str:
    return f"{sum(todo.status == 'done' for todo in plan)} of {len(plan)} done"


def plan_lines(plan: list[Todo], room: int) -> list[Text]:
    """A plan that does not fit is shown from its first open item."""
    if len(plan) <= room:
        return [todo.line() for todo in plan]
    shown = max(room - 1, 1)
    first_open = next((index for index, todo in enumerate(plan) if todo.status != "done"), len(plan))
    start = min(first_open, len(plan) - shown)
    return [*(todo.line() for todo in plan[start : start + shown]), Text(f"… {progress(plan)}", "dim")]

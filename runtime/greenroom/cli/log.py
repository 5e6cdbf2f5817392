"""A run as lines of text, one for each thing that happened."""

from rich.text import Text

from greenroom.cli.plans import plan_in, progress
from greenroom.cli.screen import STATUS_STYLES
from greenroom.cli.wording import arguments_of, awaited, one_line, path_of, prose, source_of
from greenroom.schema.events import Event


def log_line(event: Event, limit: int | None = None) -> Text | None:
    """Only whole replies are told, since a line cannot be retracted. An agent's last is its caller's result."""
    path = path_of(source_of(event))
    match event.type:
        case "message" if event.message.text and event.message.tool_calls:
            verb, style, detail = "said", "", event.message.text
        case "tool_call" if event.attempt == 1:
            verb, style, detail = "called", "cyan", arguments_of(event.arguments)
        case "tool_call":
            verb, style, detail = "continued", "cyan", ""
        case "tool_result" if event.result.is_error:
            verb, style, detail = "failed", "red", event.result.text
        case "tool_result":
            verb, style, detail = "returned", "green", event.result.text
        case "interrupt":
            verb, style, detail = "paused", "yellow", f"{event.interrupt.kind} {event.interrupt.id}"
        case "waiting":
            aside = f" (one was set aside: {event.set_aside})" if event.set_aside else ""
            verb, style, detail = "waits", "cyan", awaited(event.name, event.until, event.children) + aside
        case "child":
            verb, style, detail = event.status, STATUS_STYLES[event.status], f"as run {event.run_id}"
        case "custom" if (plan := plan_in(event.data)) is not None:
            heading = Text.assemble((path, "bold"), " ", ("planned", "cyan"), " ", progress(plan))
            return Text("\n  ").join([heading, *(todo.line() for todo in plan)])
        case "custom":
            verb, style, detail = "emitted", "", prose(event.data)
        case "finished" if event.kind != "model" and event.outcome in ("done", "failed"):
            verb, style, detail = event.outcome, "red" if event.error else "green", str(event.error or "")
        case _:
            return None
    line = Text.assemble((path, "bold"), " ", (verb, style), " ", one_line(detail, limit))
    line.rstrip()
    return line

"""The arguments and options that several commands take."""

from typing import Annotated, Any, Literal, get_args

from typer import Argument, Option

from greenroom.runner.client.submit import OnBusy as BusyRule
from greenroom.runner.runner import DRAIN_SECONDS, MAX_RUNS
from greenroom.schema.events import RunStatus
from greenroom.schema.interrupts import InterruptKind
from greenroom.stores import DEFAULT_STORE

_WHERE = "Where"


def _limit(noun: str) -> Any:
    return Option(min=0, metavar="N", help=f"At most this many {noun} in the whole run.", rich_help_panel="Limits")


Target = Annotated[str, Argument(metavar="TARGET", help="An agent, a graph or a Runner: file.py:name or module:name.")]
Targets = Annotated[
    list[str], Argument(metavar="TARGET...", help="Agents and graphs, or one Runner: file.py:name or module:name.")
]
CodeVersion = Annotated[str | None, Option(metavar="NAME", help="This code's version, by which runs are routed.")]
Drain = Annotated[
    float | None,
    Option(min=0, metavar="SECONDS", help="How long tools get to finish on stopping.", show_default=str(DRAIN_SECONDS)),
]
MaxRuns = Annotated[
    int | None, Option(min=1, metavar="N", help="How many runs may be at work.", show_default=str(MAX_RUNS))
]
LogLevel = Annotated[Literal["info", "warning", "error"], Option(help="The least that is logged, as JSON on stderr.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="0 is any free port.")]
Bind = Annotated[str, Option(metavar="IP", help="The address to listen on.")]
RunId = Annotated[str, Argument(metavar="RUN_ID", help="As listed by 'greenroom runs'.")]
Store = Annotated[
    str | None,
    Option(metavar="PATH|URL", help="Where runs are kept.", show_default=DEFAULT_STORE, rich_help_panel=_WHERE),
]
Host = Annotated[
    Literal["ray", "local"] | None,
    Option(help="Run on Ray actors, or in this process.", show_default="ray", rich_help_panel=_WHERE),
]
DevHost = Annotated[
    Literal["ray", "local"] | None,
    Option(help="Run on Ray actors, or in one process.", show_default="local, or a cluster", rich_help_panel=_WHERE),
]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="Join this Ray cluster.", rich_help_panel=_WHERE)]
Tenant = Annotated[str, Option(metavar="NAME", help="Whose runs these are.", rich_help_panel=_WHERE)]
Session = Annotated[str | None, Option(metavar="NAME", help="The conversation to continue or begin.")]
OnBusy = Annotated[BusyRule, Option(help="What to do if another run holds the session.")]
Values = Annotated[list[str] | None, Option("--value", metavar="KEY=TEXT", help="An entry of ctx.values. Repeatable.")]
Attach = Annotated[
    list[str] | None, Option(metavar="FILE", help="Send an image, a PDF or a text file with the message. Repeatable.")
]
MaxModelCalls = Annotated[int | None, _limit("model calls")]
MaxToolCalls = Annotated[int | None, _limit("tool calls")]
MaxTokens = Annotated[int | None, _limit("tokens")]
MaxCost = Annotated[float | None, _limit("dollars")]
Deadline = Annotated[
    str | None,
    Option(metavar="TIME", help="Cancel the run then: 10m (from now), or 2027-01-31T09:00.", rich_help_panel="Limits"),
]
NoPrompt = Annotated[bool, Option("--no-prompt", help="At a pause, print how to answer instead of asking.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and never prompt.")]
OfJob = Annotated[str | None, Option(metavar="ID", help="Only this job's rows.")]
OfRoot = Annotated[str | None, Option(metavar="NAME", help="Only runs of this agent or graph.")]
OfSession = Annotated[str | None, Option(metavar="NAME", help="Only this session's runs.")]
OfStatus = Annotated[RunStatus | None, Option(metavar="STATUS", help=f"One of {', '.join(get_args(RunStatus))}.")]
Since = Annotated[str | None, Option(metavar="TIME", help="Only runs created since: 2h (ago), or 2027-01-31T09:00.")]
Until = Annotated[str | None, Option(metavar="TIME", help="Only runs created before this.")]
OfTool = Annotated[str | None, Option(metavar="NAME", help="Only calls of this tool.")]
OfKind = Annotated[InterruptKind | None, Option(help="Only interrupts of this kind.")]
Limit = Annotated[int, Option(min=1, max=1_000_000, metavar="N", help="List at most this many.")]

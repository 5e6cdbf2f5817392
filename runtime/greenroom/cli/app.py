"""The commands, put together."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from typing import Any, cast

import typer
from typer.core import TyperGroup

from greenroom.cli.commands import (
    answer,
    cancel,
    chat,
    graph,
    inbox,
    job,
    prune,
    resume,
    run,
    runs,
    serve,
    show,
    workers,
)
from greenroom.cli.environment import read_environment
from greenroom.cli.exits import ExitCode
from greenroom.cli.screen import Screen
from greenroom.schema.errors import GreenroomError

Command = Callable[..., Coroutine[Any, Any, ExitCode | None]]
COMMANDS: dict[str, list[Command]] = {
    "Run a program": [run.run, chat.chat, resume.resume, job.job, serve.serve, graph.graph],
    "Run on workers": [workers.worker, workers.submit, workers.workers],
    "Work with stored runs": [runs.runs, show.show, inbox.inbox, answer.answer, cancel.cancel, prune.prune],
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, by default the process's own, and return its exit code."""
    app = typer.Typer(
        help="Run durable trees of LLM agents, and answer them when they pause.",
        epilog="Exit codes: 0 completed, 1 failed, 2 refused, 3 paused, 4 cancelled, 130 interrupted.\n\n"
        "Options can be set in the environment: --store is GREENROOM_STORE.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for panel, commands in COMMANDS.items():
        for command in commands:
            app.command(rich_help_panel=panel)(_blocking(command))
    group = cast(TyperGroup, typer.main.get_command(app))
    read_environment(group)
    try:
        group(arguments, prog_name="greenroom")
    except SystemExit as leaving:
        if not isinstance(leaving.code, int):
            raise
        return leaving.code
    return ExitCode.COMPLETED


def _blocking(command: Command) -> Callable[..., None]:
    @wraps(command)
    def invoke(**options: Any) -> None:
        try:
            code = asyncio.run(command(**options))
        except GreenroomError as error:
            Screen().error(str(error))
            code = ExitCode.REFUSED
        except asyncio.CancelledError:
            code = ExitCode.INTERRUPTED
        raise typer.Exit(int(code or 0))

    return invoke

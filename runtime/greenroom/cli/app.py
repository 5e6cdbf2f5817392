"""The commands, put together."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from importlib.metadata import version
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from greenroom.cli.commands import (
    answer,
    cancel,
    chat,
    compare,
    dev,
    doctor,
    export,
    files,
    fork,
    graph,
    inbox,
    init,
    job,
    jobs,
    prune,
    resume,
    run,
    runs,
    send,
    serve,
    show,
    workers,
)
from greenroom.cli.environment import dotenv_loaded, read_environment
from greenroom.cli.exits import ExitCode
from greenroom.cli.screen import Screen
from greenroom.schema.errors import GreenroomError

Command = Callable[..., Coroutine[Any, Any, ExitCode | None]]
COMMANDS: dict[str, list[Command]] = {
    "Develop": [init.init, dev.dev, doctor.doctor],
    "Run a program": [run.run, chat.chat, resume.resume, fork.fork, job.job, serve.serve, graph.graph],
    "Run on workers": [workers.worker, workers.submit, workers.workers],
    "Work with stored runs": [
        runs.runs,
        jobs.jobs,
        show.show,
        compare.compare,
        export.export,
        files.files,
        inbox.inbox,
        answer.answer,
        send.send,
        cancel.cancel,
        prune.prune,
    ],
}


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """Typer's help would show a flag as if it took a value, `<bool>`."""
    for each in parameters:
        if isinstance(each, TyperOption) and each.is_flag:
            each.metavar = ""
    return parameters


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"greenroom {version('greenroom')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Those that come before any command."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, by default the process's own, and return its exit code."""
    app = typer.Typer(
        help="Run durable trees of LLM agents, and answer them when they pause.",
        epilog="Exit codes: 0 completed, 1 failed, 2 refused, 3 paused, 4 cancelled, 130 interrupted.\n\n"
        "Options can be set in the environment or in .env: --store is GREENROOM_STORE.",
        cls=_Group,
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for panel, commands in COMMANDS.items():
        for command in commands:
            app.command(cls=_Command, rich_help_panel=panel)(_blocking(command))
    group = cast(TyperGroup, typer.main.get_command(app))
    read_environment(group)
    try:
        with dotenv_loaded():
            group(arguments, prog_name="greenroom")
    except GreenroomError as error:
        Screen().error(str(error))
        return ExitCode.REFUSED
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
        except asyncio.CancelledError:
            code = ExitCode.INTERRUPTED
        raise typer.Exit(int(code or 0))

    return invoke

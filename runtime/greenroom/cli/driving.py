"""Seeing a run through: watch it, ask at each pause, and say how it ended."""

import asyncio
from contextlib import suppress
from typing import Any

from rich.text import Text

from greenroom.cli.exits import ExitCode
from greenroom.cli.interrupts import answering_commands, card_with_commands, offered
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.watching import watch
from greenroom.cli.wording import as_data, one_line, path_of, prose, spending
from greenroom.runner.client.run import Result, Run
from greenroom.schema.errors import GreenroomError, LimitReached
from greenroom.stores.entities import UNDER_WAY


async def drive(screen: Screen, program: Program, run: Run[Any], *, prompt: bool) -> ExitCode:
    skipped: set[str] = set()
    try:
        while (result := await watch(screen, run)).status == "paused" and prompt and screen.attended:
            # prompt_toolkit takes a tenth of a second to load, which a script should not pay.
            from greenroom.cli.prompts import ask_all

            if not await ask_all(screen, program.runner, program.tenant, run.id, skipped):
                break
            screen.notes.print()
            # The Runner takes answers up by itself, and a run that has failed since must not be tried again.
            if (await program.runner.summary(run.id, tenant=program.tenant)).status in UNDER_WAY:
                run = program.runner.resume(run.id, tenant=program.tenant)
            else:
                run = program.runner.attach(run.id, after=result.cursor, tenant=program.tenant)
    except asyncio.CancelledError:
        with suppress(GreenroomError):
            await run.recorded()
            notice = "\nInterrupted. Tools at work may finish, unless you press Ctrl-C again. Continue the run with:"
            screen.notes.print(Text(notice, "yellow"))
            screen.notes.print(offered("", program.resume_command(run.id)))
        raise
    if screen.as_json:
        interrupts = [as_data(each) | {"commands": answering_commands(each, program)} for each in result.interrupts]
        screen.write_json(result_data(result) | {"interrupts": interrupts})
    else:
        _report(screen, program, result)
    return ExitCode[result.status.upper()]


def result_data(result: Result[Any]) -> dict[str, Any]:
    return {
        "run_id": result.run_id,
        "status": result.status,
        "output": result.output if result.status == "completed" else None,
        "interrupts": result.interrupts,
        "error": result.error,
        "usage": result.usage,
        "unstopped": result.unstopped,
    }


def warn_of_unstopped(screen: Screen, result: Result[Any]) -> None:
    for address in result.unstopped:
        screen.notes.print(Text(f"{path_of(address)} could not be stopped, and may still take effect.", "yellow"))


def _report(screen: Screen, program: Program, result: Result[Any]) -> None:
    if screen.animated:
        screen.notes.print()
    match result.status:
        case "completed":
            screen.write(prose(result.output, indent=2))
            screen.note(f"run {result.run_id} · {spending(result.usage)}")
        case "paused":
            screen.results.print(f"Run {result.run_id} is paused. Answer in any order, now or later:")
            for interrupt in result.interrupts:
                screen.results.print(Text.assemble("\n", card_with_commands(interrupt, program)))
        case "failed":
            screen.error(str(result.error))
            if result.error and result.error.code == LimitReached.code:
                screen.note("To go on, add a new budget: --max-model-calls, --max-tool-calls or --max-tokens.")
            screen.notes.print(offered("then: ", program.resume_command(result.run_id)))
        case "cancelled":
            screen.notes.print(Text(f"Run {result.run_id} is cancelled: {one_line(str(result.error))}", "magenta"))
            warn_of_unstopped(screen, result)

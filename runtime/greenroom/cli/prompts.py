"""Asking the person at the terminal, while the Runner's loop keeps turning."""

import asyncio
import sys
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output

from greenroom.cli.interrupts import card
from greenroom.cli.parsing import edited_arguments, value_for
from greenroom.cli.screen import Screen
from greenroom.cli.wording import literal
from greenroom.runner.client.operations import Operations
from greenroom.schema.errors import Conflict, InvalidInput
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry

_LATER = object()
_CHOICES = {
    "approval": ("approve", "session-wide approve", "edit", "reject", "later"),
    "breakpoint": ("approve", "later"),
    "unknown_outcome": ("try again", "completed", "reject", "later"),
}


class Keyboard:
    """Ctrl-D raises EOFError, and Ctrl-C cancels the task as it does anywhere else."""

    def __init__(self) -> None:
        self._session: PromptSession[str] = PromptSession(
            output=create_output(sys.stderr), interrupt_exception=asyncio.CancelledError
        )

    async def line(self, label: str, default: str = "") -> str:
        return await self._session.prompt_async([("bold ansicyan", label)], default=default, handle_sigint=False)


async def ask_all(screen: Screen, operations: Operations, tenant: str, run_id: str, skipped: set[str]) -> bool:
    """Record an answer to each open interrupt, or add it to `skipped`. True if the run has news."""
    answered = False
    for interrupt in await operations.interrupts(run_id, tenant=tenant):
        if interrupt.id in skipped:
            continue
        screen.notes.print()
        screen.notes.print(card(interrupt))
        if await _settle(screen, operations, tenant, interrupt):
            answered = True
        else:
            skipped.add(interrupt.id)
    return answered


async def _settle(screen: Screen, operations: Operations, tenant: str, interrupt: Interrupt) -> bool:
    keyboard = Keyboard()
    while True:
        try:
            if (answer := await _ask(keyboard, interrupt)) is _LATER:
                return False
            await operations.answer(interrupt.run_id, {interrupt.id: answer}, tenant=tenant)
        except EOFError:
            return False
        except InvalidInput as error:
            screen.error(str(error))
            continue
        except Conflict as error:
            screen.error(str(error))
        return True


async def _ask(keyboard: Keyboard, interrupt: Interrupt) -> Any:
    if interrupt.kind == "question":
        text = await keyboard.line("  answer (empty for later): ")
        return value_for(interrupt.schema, text) if text else _LATER
    match await _choose(keyboard, _CHOICES[interrupt.kind]):
        case "approve":
            return Approve()
        case "session-wide approve":
            return Approve(always=True)
        case "edit":
            proposed = literal(interrupt.info["arguments"])
            return Approve(edited_arguments(await keyboard.line("  approve with: ", proposed)))
        case "reject":
            return Reject(await keyboard.line("  reason: "))
        case "try again":
            return Retry()
        case "completed":
            return Completed(value_for(interrupt.schema, await keyboard.line("  its result: ")))
    return _LATER


async def _choose(keyboard: Keyboard, choices: tuple[str, ...]) -> str:
    """There is no default, so a stray Enter decides nothing."""
    menu = "  ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
    while True:
        typed = (await keyboard.line(f"  {menu}: ")).strip().lower()
        if chosen := next((choice for choice in choices if typed and choice.startswith(typed)), None):
            return chosen

from contextlib import suppress
from typing import Annotated, Any

from rich.text import Text
from typer import Option

from greenroom.cli import options
from greenroom.cli.exits import ExitCode
from greenroom.cli.interrupts import card
from greenroom.cli.parsing import value_for
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import counted, harmless, none_in
from greenroom.core.journal.inbox import Answered
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import Conflict, InvalidAnswer, RunNotFound
from greenroom.schema.interrupts import Approve, Interrupt, InterruptKind, Reject, Retry

# The first kind is the one that is answered unless --kind names another.
_KINDS: dict[str, tuple[InterruptKind, ...]] = {
    "--approve": ("approval", "breakpoint"),
    "--reject": ("approval", "unknown_outcome"),
    "--retry": ("unknown_outcome",),
    "--value": ("question",),
}


async def answer(
    approve: Annotated[bool, Option("--approve", help="Let the calls run.")] = False,
    always: Annotated[bool, Option("--always", help="Approve the same calls for the rest of the session.")] = False,
    reject: Annotated[bool, Option("--reject", help="Refuse the calls.")] = False,
    retry: Annotated[bool, Option("--retry", help="Run again the steps whose outcome is unknown.")] = False,
    value: Annotated[str | None, Option(metavar="TEXT", help="Answer the questions, in text or JSON.")] = None,
    reason: Annotated[str, Option(metavar="TEXT", help="What the model is told of each rejection.")] = "",
    by: Annotated[str | None, Option(metavar="NAME", help="Who decides, for the record.")] = None,
    job: options.OfJob = None,
    tool: options.OfTool = None,
    kind: options.OfKind = None,
    limit: Annotated[int, Option(min=1, max=1_000_000, metavar="N", help="Only the oldest N.")] = 1_000_000,
    yes: Annotated[bool, Option("--yes", help="Answer without showing the list and asking.")] = False,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Give one answer to everything in the inbox that matches."""
    flags = [flag for flag, given in zip(_KINDS, (approve, reject, retry, value is not None), strict=True) if given]
    if len(flags) != 1:
        raise InvalidAnswer(f"Give exactly one of {', '.join(_KINDS)}.")
    if kind not in (None, *(kinds := _KINDS[flags[0]])):
        raise InvalidAnswer(f"{flags[0]} goes with --kind {' or '.join(kinds)}.")
    if reason and not reject:
        raise InvalidAnswer("--reason goes with --reject.")
    if always and not approve:
        raise InvalidAnswer("--always goes with --approve.")

    def answer_to(interrupt: Interrupt) -> Any:
        if value is not None:
            return Answered(value_for(interrupt.schema, value), by)
        return Approve(by=by, always=always) if approve else Reject(reason, by) if reject else Retry(by)

    screen, refused = Screen(as_json), []
    async with existing_store(store) as operations:
        # Only these are answered: one that arrives while the question is on the screen has not been seen.
        chosen = await operations.interrupts(job=job, tool=tool, kind=kind or kinds[0], tenant=tenant, limit=limit)
        if chosen and not yes:
            await _confirm(screen, chosen, flags[0] + " --always" * always)
        for each in chosen:
            try:
                await operations.answer(each.run_id, {each.id: answer_to(each)}, tenant=tenant)
            except (InvalidAnswer, Conflict, RunNotFound) as error:
                refused.append({"run_id": each.run_id, "id": each.id, "error": str(error)})
                screen.error(f"Run {each.run_id}: {error}")
    answered = len(chosen) - len(refused)
    if as_json:
        screen.write_json({"answered": answered, "refused": refused})
    else:
        nothing = none_in(tenant, "Nothing that matches is waiting")
        screen.write(f"Answered {counted(answered, 'interrupt')}." if chosen else nothing)
        if answered:
            screen.note("A worker or a running job goes on with these. With neither, resume each run or rerun the job.")
    return ExitCode.FAILED if refused else ExitCode.COMPLETED


async def _confirm(screen: Screen, chosen: list[Interrupt], flag: str) -> None:
    for each in chosen:
        screen.notes.print(Text.assemble((harmless(f"Run {each.run_id}  "), "bold"), card(each), "\n"))
    plan = f"{counted(len(chosen), 'interrupt')} with {flag}"
    if not screen.attended:
        raise InvalidAnswer(f"Nothing was answered. Add --yes to answer {plan}.")
    from greenroom.cli.prompts import Keyboard

    with suppress(EOFError):
        if (await Keyboard().line(f"Answer {plan}? [y/N] ")).strip().lower() in ("y", "yes"):
            return
    raise InvalidAnswer("Nothing was answered.")

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from greenroom.cli import options
from greenroom.cli.driving import drive
from greenroom.cli.exits import ExitCode
from greenroom.cli.interrupts import answering_flags
from greenroom.cli.parsing import edited_arguments, limits_from, pairs, time_from, value_for
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.core.journal.inbox import Answered
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.runner.client.answers import AnswerChecker
from greenroom.schema.errors import InvalidAnswer
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry

Many = list[str] | None


def _flag(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Answers")


async def resume(
    target: options.Target,
    run_id: options.RunId,
    approve: Annotated[Many, _flag("ID", "Let a call run, or pass a breakpoint.")] = None,
    edit: Annotated[Many, _flag("ID=JSON", "Let a call run with these arguments instead.")] = None,
    always: Annotated[
        bool,
        Option(
            "--always",
            help="Approve the same calls for the rest of the session.",
            rich_help_panel="Answers",
        ),
    ] = False,
    reject: Annotated[Many, _flag("ID", "Refuse a call, or give up on one whose outcome is unknown.")] = None,
    reason: Annotated[str, _flag("TEXT", "What the model is told of each rejection.")] = "",
    answer: Annotated[Many, _flag("ID=VALUE", "Answer a question, in text or JSON.")] = None,
    retry: Annotated[Many, _flag("ID", "The step did not take effect: run it again.")] = None,
    completed: Annotated[Many, _flag("ID=RESULT", "The step did take effect: go on with this result.")] = None,
    by: Annotated[str | None, _flag("NAME", "Who decides, for the record.")] = None,
    max_model_calls: options.MaxModelCalls = None,
    max_tool_calls: options.MaxToolCalls = None,
    max_tokens: options.MaxTokens = None,
    max_cost: options.MaxCost = None,
    deadline: options.Deadline = None,
    no_prompt: options.NoPrompt = False,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Answer a paused run, or continue one that failed or was interrupted."""
    if reason and not reject:
        raise InvalidAnswer("--reason goes with --reject ID.")
    if always and not (approve or edit):
        raise InvalidAnswer("--always goes with --approve ID or --edit ID=JSON.")
    limits = limits_from(model_calls=max_model_calls, tool_calls=max_tool_calls, tokens=max_tokens, cost=max_cost)
    ends = time_from("--deadline", deadline)
    screen, program = Screen(as_json), Program(target, store, host, address, tenant)
    # Mistakes are refused before Ray is started. Answered interrupts count, since an answer may be repeated.
    async with existing_store(program.runner.location) as operations:
        await operations.summary(run_id, tenant=tenant)
        row = await operations.store.find(tenant, run_id)
        assert row is not None
        # A tree moves only while its top run is driven.
        top = (await operations.store.lineage(row.key))[0]
        run_id, tree = top.run_id, [top, *await operations.store.descendants(top.key)]
        interrupts = [each for run in tree for each in (await operations.store.inbox(run.key)).interrupts]
    known = {each.id: each.interrupt(run_id) for each in interrupts}

    def typed(flag: str, given: Many, form: str) -> list[tuple[str, Any]]:
        found = pairs(flag, given, form)
        return [(id, value_for(known[id].schema if id in known else {}, text)) for id, text in found]

    edits = [(id, Approve(edited_arguments(text), by, always=always)) for id, text in pairs("--edit", edit, "ID=JSON")]
    by_flag: dict[str, list[tuple[str, Any]]] = {
        "approve": [*((id, Approve(by=by, always=always)) for id in approve or ()), *edits],
        "reject": [(id, Reject(reason, by)) for id in reject or ()],
        "answer": [(id, Answered(value, by)) for id, value in typed("--answer", answer, "ID=VALUE")],
        "retry": [(id, Retry(by)) for id in retry or ()],
        "completed": [(id, Completed(value, by)) for id, value in typed("--completed", completed, "ID=RESULT")],
    }
    answers = _merged(by_flag, known)
    AnswerChecker().accept(run_id, answers, interrupts)
    async with program.opened(screen):
        resumed = program.runner.resume(run_id, answers, tenant=tenant, limits=limits, deadline=ends)
        return await drive(screen, program, resumed, prompt=not no_prompt)


def _merged(by_flag: Mapping[str, list[tuple[str, Any]]], known: Mapping[str, Interrupt]) -> dict[str, Any]:
    answers: dict[str, Any] = {}
    for flag, given in by_flag.items():
        for id, answer in given:
            if id in known and flag not in (ways := answering_flags(known[id])):
                fitting = " or ".join(" ".join(flags) for flags in ways.values())
                raise InvalidAnswer(f"Interrupt {id} ({known[id].kind}) takes {fitting}.")
            if answers.setdefault(id, answer) != answer:
                raise InvalidAnswer(f"Interrupt {id} is given two answers. Keep one.")
    return answers

"""The routes of the inbox: what waits for an answer, answers to many runs at once, and who decided what."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from greenroom.runner.client.answers import Decision, decisions_in
from greenroom.runner.client.listing import Filters, InterruptSearch, run_filter
from greenroom.runner.runner import Runner
from greenroom.schema.errors import GreenroomError
from greenroom.schema.interrupts import Interrupt, InterruptKind
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.bodies import Answer, Name, Problem
from greenroom.server.encoding import Json
from greenroom.server.errors import refusal_for
from greenroom.server.queries import Filtered, Limit, page, require_known_query, stored_run
from greenroom.server.upkeep import log_failure

router = APIRouter(prefix="/api", tags=["Inbox"], dependencies=[Depends(require_known_query)])
MAX_ANSWERS = 100


class AddressedAnswer(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run_id: Name
    interrupt_id: Name
    answer: Answer


class AddressedAnswers(BaseModel):
    model_config = ConfigDict(extra="forbid")

    answers: list[AddressedAnswer] = Field(min_length=1, max_length=MAX_ANSWERS)


@dataclass
class AnswerOutcome:
    """`error` says why an answer was not taken. `decision` is the one that stands, which may be someone else's."""

    run_id: str
    interrupt_id: str
    error: Problem | None
    decision: Decision | None


async def _search(
    kind: InterruptKind | None = None, tool: str | None = None, text: str | None = None
) -> InterruptSearch:
    return InterruptSearch(kind, tool, text)


Search = Annotated[InterruptSearch, Depends(_search)]


@router.get("/inbox", response_model=list[Interrupt])
async def read_inbox(
    request: Request,
    tenant: Tenant,
    runner: OpenRunner,
    filters: Filtered,
    search: Search,
    limit: Limit = 100,
    after: str | None = None,
) -> Response:
    """What waits for an answer, oldest first. `text` is looked for in the `info`, or is a run's id."""
    found = await runner.interrupts(
        kind=search.kind, tool=search.tool, text=search.text, tenant=tenant, limit=limit + 1, after=after, **filters
    )
    count = partial(_count, runner, "interrupts", tenant, filters, search)
    return await page(request, found, limit, "after", _cursor, count)


@router.get("/decisions", response_model=list[Decision])
async def list_decisions(
    request: Request,
    tenant: Tenant,
    runner: OpenRunner,
    filters: Filtered,
    search: Search,
    limit: Limit = 100,
    after: str | None = None,
) -> Response:
    """Who decided what, the newest run first. `text` is also looked for in the answer, and in who gave it."""
    found = await runner.decisions(
        kind=search.kind, tool=search.tool, text=search.text, tenant=tenant, limit=limit + 1, after=after, **filters
    )
    count = partial(_count, runner, "decisions", tenant, filters, search)
    return await page(request, found, limit, "after", lambda last: _cursor(last.interrupt), count)


@router.post("/inbox/answers", response_model=list[AnswerOutcome])
async def answer_many(body: AddressedAnswers, tenant: Tenant, runner: OpenRunner) -> Response:
    """Record answers to the interrupts of any runs, and carry on. Each is taken or refused by itself.

    A failed run stays failed.
    """
    outcomes: list[AnswerOutcome] = []
    for run_id, group in groupby(body.answers, lambda given: given.run_id):
        answers = list(group)
        errors = await _answer(runner, tenant, run_id, answers)
        row = await runner.store.find(tenant, run_id) if run_id.isprintable() else None
        decisions = {each.interrupt.id: each for each in await decisions_in(runner.store, row)} if row else {}
        outcomes += [
            AnswerOutcome(run_id, given.interrupt_id, error, decisions.get(given.interrupt_id))
            for given, error in zip(answers, errors, strict=True)
        ]
    return Json(outcomes)


async def _answer(
    runner: Runner[Any, Any], tenant: str, run_id: str, answers: list[AddressedAnswer]
) -> list[Problem | None]:
    """A run takes its answers together if it can, so that it wakes once."""
    by_id = {given.interrupt_id: given.answer.answer() for given in answers}
    try:
        if len(by_id) == len(answers):
            await _record(runner, tenant, run_id, by_id)
            return [None] * len(answers)
    except GreenroomError as error:
        if len(answers) == 1:
            refusal = refusal_for(error)
            return [Problem(refusal.code, refusal.detail)]
    return [(await _answer(runner, tenant, run_id, [given]))[0] for given in answers]


async def _record(runner: Runner[Any, Any], tenant: str, run_id: str, answers: dict[str, Any]) -> None:
    # Resuming would try the failed step again, which whoever answers, or repeats an answer, has not asked for.
    if (await stored_run(runner, tenant, run_id)).row.status == "failed":
        await runner.answer(run_id, answers, tenant=tenant)
    else:
        run = runner.resume(run_id, answers, tenant=tenant)
        await run.recorded()
        run.task.add_done_callback(log_failure)


def _cursor(interrupt: Interrupt) -> str:
    return f"{interrupt.run_id}:{interrupt.id}"


async def _count(
    runner: Runner[Any, Any],
    listing: Literal["interrupts", "decisions"],
    tenant: str,
    filters: Filters,
    search: InterruptSearch,
) -> int:
    if search == InterruptSearch(None, None, None):
        return await runner.count(listing, tenant=tenant, **filters)
    where = run_filter(tenant, filters)
    if listing == "decisions":
        return await search.count(runner.store.answered_interrupts, where)
    return await search.count(runner.store.open_interrupts, replace(where, unfinished=True))

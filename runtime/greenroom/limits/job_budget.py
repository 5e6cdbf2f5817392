"""One budget for all the rows of a job, wherever they run."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import add, sub

from greenroom.core.futures import cancel_and_wait, wait_for_event
from greenroom.core.journal.records import OUTCOMES, Record
from greenroom.schema.errors import BudgetSpent, Failure, LimitReached, StoreError
from greenroom.schema.usage import PICODOLLARS, Counts, Limits
from greenroom.stores.entities import LEASE_SECONDS
from greenroom.stores.job_records import Charge
from greenroom.stores.protocol import Store

# How often a call that waits for room looks for what other processes have given back.
WAIT_SECONDS = 0.05
_UNBOUNDED = 2**63 - 1
_NOTHING = Charge()


@dataclass(slots=True)
class _Request:
    run: Hashable
    address: str
    counts: Counts
    granted: "asyncio.Future[None]"


class JobBudget:
    """One coordinator's part in a job's budget. A call starts only once its reservation is in the store.

    A call that does not fit waits for those in progress, which may cost less than they reserved. If there are none, the
    job halts. A reservation whose outcome is lost stays charged, since the provider may have billed the call.
    """

    def __init__(self, store: Store, tenant: str, job: str, holder: str) -> None:
        self._store, self._name, self._holder = store, (tenant, job), holder
        self._reserved: dict[Hashable, dict[str, Charge]] = {}
        self._waiting: list[_Request] = []
        # What calls have cost beyond their reservations, and the store has yet to hear of.
        self._unsaved = _NOTHING
        self._due = asyncio.Event()
        self._saving: asyncio.Task[None] | None = None

    def enter(self, run: Hashable) -> None:
        self._reserved[run] = {}

    async def reserve(self, run: Hashable, address: str, counts: Sequence[int]) -> None:
        """This replaces the step's earlier reservation, since `counts` includes what the step has spent."""
        self._charge(_NOTHING, self._forget(run, address))
        self._waiting.append(request := _Request(run, address, Counts(*counts), asyncio.Future()))
        await request.granted

    def settle(self, run: Hashable, record: Record) -> None:
        if not record.usage and record.phase in ("started", "stopped"):
            # If the step has a reservation, its call was lost or cut off.
            if self._forget(run, record.address).model_calls:
                self._due.set()
        elif record.usage or record.phase in OUTCOMES:
            used = charge_of(record.usage.counts) if record.usage else _NOTHING
            if (reserved := self._forget(run, record.address)) != used or reserved.model_calls:
                self._charge(used, reserved)

    def leave(self, run: Hashable) -> None:
        del self._reserved[run]
        self._due.set()

    async def close(self) -> None:
        """For when every run has left. If the store is out of reach, their reservations stay charged."""
        if saving := self._saving:
            await asyncio.wait([saving], timeout=3)
            await cancel_and_wait([saving])

    def _forget(self, run: Hashable, address: str) -> Charge:
        return self._reserved.get(run, {}).pop(address, _NOTHING)

    def _charge(self, used: Charge, reserved: Charge) -> None:
        self._unsaved = _minus(_plus(self._unsaved, used), reserved)
        self._due.set()
        self._saving = self._saving or asyncio.create_task(self._keep_saving())

    async def _keep_saving(self) -> None:
        while self._due.is_set() or self._waiting or self._reserved or any(self._unsaved):
            await wait_for_event(self._due, WAIT_SECONDS if self._waiting else LEASE_SECONDS / 4)
            self._due.clear()
            try:
                await self._save()
            except StoreError as error:
                self._refuse(self._waiting, error)
        self._saving = None

    async def _save(self) -> None:
        """Record what has been spent, and grant every request that fits, in one write."""
        use = await self._store.budget_use(*self._name, self._holder)
        budget, saved = use.budget or Limits(), self._unsaved
        own, bounds = _plus(use.own, saved), _bounds(budget)
        fitting, blocked = list[_Request](), list[tuple[_Request, str]]()
        for request in list(self._waiting):
            try:
                if budget.cost is not None:
                    require_price("job", request.address, request.counts)
            except LimitReached as error:
                await self._halt([request], str(error))
                continue
            wanted = charge_of(request.counts)
            amounts = zip(Charge._fields, _touched(wanted), _plus(own, use.others, wanted), bounds, strict=True)
            if over := [name for name, is_touched, total, bound in amounts if is_touched and total > bound]:
                blocked.append((request, over[0]))
            else:
                fitting.append(request)
                own = _plus(own, wanted)
        # A run that is waiting here may be doing so inside its own call in progress.
        stalled = {request.run for request, _ in blocked}
        busy = any(request.counts.model_calls for request in fitting) or any(
            each.model_calls for run, calls in self._reserved.items() if run not in stalled for each in calls.values()
        )
        asked = _touched(_minus(own, _plus(use.own, saved)))
        most = Charge(*(b - mine if more else _UNBOUNDED for b, mine, more in zip(bounds, own, asked, strict=True)))
        if not await self._store.spend(*self._name, self._holder, own, busy, most if fitting else None):
            self._due.set()
            return
        self._unsaved = _minus(self._unsaved, saved)
        for request in fitting:
            self._grant(request)
        if blocked and not (busy or use.others_busy or any(self._unsaved)):
            await self._halt([request for request, _ in blocked], _spent(budget, blocked[0][1]))

    def _grant(self, request: _Request) -> None:
        self._waiting.remove(request)
        if request.granted.done() or request.run not in self._reserved:
            self._charge(_NOTHING, charge_of(request.counts))
        else:
            self._reserved[request.run][request.address] = charge_of(request.counts)
        if not request.granted.done():
            request.granted.set_result(None)

    async def _halt(self, requests: Sequence[_Request], reason: str) -> None:
        if not all(request.granted.done() for request in requests):
            await self._store.halt_job(*self._name, Failure(BudgetSpent.code, reason))
        self._refuse(requests, BudgetSpent(reason))

    def _refuse(self, requests: Sequence[_Request], error: Exception) -> None:
        for request in list(requests):
            self._waiting.remove(request)
            if not request.granted.done():
                request.granted.set_exception(error)


def charge_of(counts: Sequence[int]) -> Charge:
    used = Counts(*counts)
    return Charge(used.model_calls, used.tool_calls, used.input_tokens + used.output_tokens, used.picodollars)


async def charge_earlier_work(store: Store, tenant: str, job: str, spent: Sequence[int]) -> None:
    """A budget covers what the job spent before it had one."""
    use = await store.budget_use(tenant, job, "")
    missing = Charge(*(max(0, each) for each in _minus(charge_of(spent), use.others)))
    await store.spend(tenant, job, "", missing, False, None)


def require_price(whose: str, address: str, wanted: Counts) -> None:
    if wanted.priced_calls < wanted.model_calls:
        raise LimitReached(
            f"The {whose} has a limit on cost, but the price of the model at {address} is not known. "
            "Give the model price=Price(input=..., output=...), in dollars for a million tokens."
        )


def _bounds(budget: Limits) -> Charge:
    given = budget.model_calls, budget.tool_calls, budget.tokens, budget.cost and int(budget.cost * PICODOLLARS)
    return Charge(*(_UNBOUNDED if each is None else min(int(each), _UNBOUNDED) for each in given))


def _touched(wanted: Charge) -> tuple[bool, ...]:
    """Which bounds apply. A model call uses tokens and money even if it reserves none, as with no `max_tokens`."""
    return wanted.model_calls > 0, wanted.tool_calls > 0, wanted.model_calls > 0, wanted.model_calls > 0


def _spent(budget: Limits, name: str) -> str:
    amount = f"${budget.cost:f}" if name == "picodollars" else f"{getattr(budget, name)} {name.replace('_', ' ')}"
    return f"The job's budget of {amount} has no room for another call. Raise it, and run the job again."


def _plus(first: Charge, *others: Charge) -> Charge:
    for other in others:
        first = Charge(*map(add, first, other))
    return first


def _minus(first: Charge, second: Charge) -> Charge:
    return Charge(*map(sub, first, second))

"""The rows of jobs in a coordinator: which are ready, whose budget they spend, and when their job should halt."""

import asyncio
from uuid import uuid4

from greenroom.core.journal.records import Ended
from greenroom.limits.job_budget import JobBudget
from greenroom.runner.coordinator.active_run import ActiveRun
from greenroom.runner.coordinator.ledger import Superseded
from greenroom.runner.wire import Ending, Mailbox, ToCaller
from greenroom.schema.errors import BudgetSpent, Failure, HostError, JobHalted, ModelUnavailable
from greenroom.schema.usage import Limits
from greenroom.stores.entities import Claimant, RunRow
from greenroom.stores.protocol import Store

# No further row is begun while the inputs at work come to this much.
BYTES_AT_WORK = 32 << 20
# This many failures in a row, all of one kind, are taken for a fault that every row would meet.
HALT_AFTER = 20
# These say nothing about the row.
OUTAGES = (ModelUnavailable.code, HostError.code)
_JobName = tuple[str, str]


class JobRows:
    """What a coordinator does for the runs that belong to jobs."""

    def __init__(self, claimant: Claimant, store: Store, caller: Mailbox) -> None:
        self._claimant, self._store, self._caller = claimant, store, caller
        # By run: the bytes of its input and the job that pays for it.
        self._offered: dict[int, tuple[int, str | None]] = {}
        self._bytes = 0
        self._holder = uuid4().hex
        self._budgets: dict[_JobName, JobBudget] = {}
        self._streaks: dict[_JobName, tuple[str, int]] = {}

    async def ready(self, limit: int) -> list[RunRow]:
        """The job with the fewest rows at work comes first."""
        claimant = self._claimant
        if not (limit and claimant.roots and (claimant.submissions or claimant.state == "working")):
            return []
        lanes = await self._store.job_lanes(claimant, limit)
        turns = [(lane.at_work + n, *each, lane.payer) for lane in lanes for n, each in enumerate(lane.ready)]
        rows, total = [], self._bytes
        self._offered = {}
        for _, row, size, payer in sorted(turns, key=lambda turn: (turn[0], turn[1].key)):
            if total >= BYTES_AT_WORK:
                break
            rows.append(row)
            self._offered[row.key], total = (size, payer), total + size
        return rows

    async def drive(self, run: ActiveRun) -> Ending | None:
        ledger, row = run.ledger, run.ledger.row
        assert row.job is not None
        offered, budget = self._offered.pop(row.key, None), None
        size, payer = offered or (0, None)
        self._bytes += size
        try:
            if not offered and (job := await self._store.job(row.tenant, row.job)):
                payer = job.payer
            if payer is not None:
                if (name := (row.tenant, payer)) not in self._budgets:
                    self._budgets[name] = JobBudget(self._store, *name, self._holder)
                ledger.limit(ledger.budget.limits if ledger.budget else Limits())
                assert ledger.budget is not None
                ledger.budget.job = budget = self._budgets[name]
                budget.enter(ledger.budget)
            if (ending := await run.drive()) and not ending.is_waiting:
                if offered:
                    await self._halt_if_hopeless((row.tenant, row.job), ending, is_retry=row.cursor > 0)
                self._tell(row, ending)
            return ending
        except Exception as error:
            if not isinstance(error, Superseded):
                self._tell(row, Failure.of(error))
            raise
        finally:
            self._bytes -= size
            if budget:
                budget.leave(ledger.budget)

    async def close(self) -> None:
        await asyncio.gather(*(budget.close() for budget in self._budgets.values()))

    def _tell(self, row: RunRow, outcome: Ending | Failure) -> None:
        if self._claimant.submissions and row.job:
            self._caller.tell(ToCaller.row_left, row.tenant, row.job, row.run_id, outcome)

    async def _halt_if_hopeless(self, job: _JobName, ending: Ending, is_retry: bool) -> None:
        earlier, count = self._streaks.pop(job, ("", 0))
        ended = ending.record.read(Ended)
        if ended.status != "failed" or not (error := ended.error) or error.code == BudgetSpent.code:
            return
        is_outage = error.code in OUTAGES
        # Rows that are being retried were picked for failing, so their failing again says little.
        if is_retry and not is_outage:
            return
        kind = error.code if is_outage else error.message
        if (count := count + 1 if kind == earlier else 1) < HALT_AFTER:
            self._streaks[job] = kind, count
            return
        fix = "continue it" if is_outage else "continue it with its failed rows retried"
        halt = Failure(JobHalted.code, f"{HALT_AFTER} rows failed alike: {error} Fix that, and {fix}.")
        await self._store.halt_job(*job, halt, unless_any_completed=not is_outage)

"""The coordinator's reports on the runs that it owns."""

import asyncio
from collections.abc import Sequence
from typing import Any

from greenroom.core.journal.records import Created, Ended, Record
from greenroom.core.tracing import RunTrace
from greenroom.runner.coordinator.ledger import Ledger
from greenroom.runner.reports import Progressed, Raised, Settled
from greenroom.runner.wire import Delta, Mailbox, ToCaller
from greenroom.stores.entities import RunRow

PROGRESS_SECONDS = 0.2


class Reporter:
    """The sender of reports. Progress is reported only while the caller has observers."""

    def __init__(self, caller: Mailbox) -> None:
        self.caller = caller
        self.observed = self.traced = False

    def trace(self, row: RunRow, created: Created) -> RunTrace | None:
        if not (self.traced or created.traceparent):
            return None
        return RunTrace(created.salt, created.traceparent, row.cursor, self.traced)

    def follow(self, ledger: Ledger, left: "asyncio.Future[Any]") -> None:
        """Report what a ledger commits from now on, until its run has `left` this coordinator."""
        run = _FollowedRun(self, ledger)
        ledger.listeners.append(run.committed)
        left.add_done_callback(lambda _: run.report_progress(left=True))


class _FollowedRun:
    """One claim of a run, and how far it has committed."""

    def __init__(self, reporter: Reporter, ledger: Ledger) -> None:
        self._reporter, self._ledger = reporter, ledger
        self._known = self._cursor = ledger.seq
        self._timer: asyncio.TimerHandle | None = None

    def committed(self, items: Sequence[Record | Delta]) -> None:
        ledger, caller = self._ledger, self._reporter.caller
        for record in items:
            if isinstance(record, Delta):
                continue
            self._cursor = record.seq
            if record.phase == "interrupt":
                caller.tell(ToCaller.report, Raised(ledger.row, record))
            elif record.phase == "ended":
                ended = record.read(Ended)
                caller.tell(ToCaller.report, Settled(ledger.row, ended.status, ended.error, ledger.usage))
        if self._reporter.observed and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self.report_progress)

    def report_progress(self, left: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if left:
            self._ledger.listeners.remove(self.committed)
        if self._reporter.observed:
            self._reporter.caller.tell(ToCaller.report, Progressed(self._ledger.row, self._known, self._cursor, left))

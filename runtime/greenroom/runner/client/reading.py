"""Listing and reading stored runs, sessions and jobs."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Literal, Unpack, get_args, overload

from greenroom.agents.history import history_of
from greenroom.components.models.requests import RecordedRequest
from greenroom.core.addresses import ROOT_SCOPE, is_within
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.options import check_names, require_whole
from greenroom.jobs.atif import atif_of
from greenroom.jobs.compare import Comparison, comparison_of
from greenroom.jobs.export import Conversation, Transcript
from greenroom.jobs.report import JobReport, report_of
from greenroom.runner.client import trees
from greenroom.runner.client.answers import Decision
from greenroom.runner.client.job_results import JobSummary, required_job, summary_of
from greenroom.runner.client.listing import (
    Filters,
    InterruptSearch,
    run_filter,
    runs_with_text,
    session_position,
    titled_sessions,
)
from greenroom.runner.client.run import RunSummary
from greenroom.schema.errors import InvalidInput, RunNotFound
from greenroom.schema.interrupts import Interrupt, InterruptKind
from greenroom.schema.messages import Message, Role
from greenroom.schema.usage import Usage
from greenroom.stores.entities import Listing, RunFilter, RunRow, SessionSummary, VersionSummary, WorkerSummary
from greenroom.stores.job_records import StoredJob
from greenroom.stores.protocol import Store
from greenroom.stores.queries import past_of
from greenroom.workspace.files import stored_files
from greenroom.workspace.table import OFFLOADED, Entry, is_file_path


class StoreReader(ABC):
    """The half of Operations that changes nothing."""

    @property
    @abstractmethod
    def store(self) -> Store: ...

    async def workers(self) -> list[WorkerSummary]:
        """The workers that are alive, for all tenants."""
        return await self.store.workers()

    async def versions(self) -> list[VersionSummary]:
        """The versions of code that unfinished runs still need, in all tenants."""
        return await self.store.versions()

    async def runs(
        self,
        *,
        text: str | None = None,
        tenant: str = DEFAULT_TENANT,
        limit: int = 100,
        before: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[RunSummary]:
        """Newest first. `text` is in the id, session or input. For the next page, `before` is the last run's id."""
        where = _chosen(tenant, filters, text, limit)
        where = replace(where, before=(await self._find(tenant, before)).key if before else None)
        rows = await (self.store.runs(where) if text is None else runs_with_text(self.store, tenant, where, text))
        return await self._summaries(rows)

    async def report(self, job_id: str, *, by: str | None = None, tenant: str = DEFAULT_TENANT) -> JobReport:
        """A job's counts, usage and scores so far. `by` names an input column to group them by."""
        check_names(tenant=tenant, job_id=job_id)
        return await report_of(self.store, tenant, job_id, by)

    async def jobs(
        self,
        *,
        text: str | None = None,
        tenant: str = DEFAULT_TENANT,
        limit: int | None = None,
        before: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[JobSummary]:
        """Newest first. `text` is in the id. For the next page, `before` is the last job's id."""
        where = replace(_chosen(tenant, filters, text, 1 << 62 if limit is None else limit), text=text)
        if before is not None and not await self.runs(job=before, tenant=tenant, limit=1):
            raise RunNotFound(f"There is no job {before!r}. Check the id, the store and the tenant.")
        return [await summary_of(self.store, tenant, job_id) for job_id in await self.store.jobs(where, before)]

    async def job(self, job_id: str, *, tenant: str = DEFAULT_TENANT) -> JobSummary:
        """How one job stands."""
        return await summary_of(self.store, tenant, (await self._find_job(tenant, job_id)).job_id)

    async def sessions(
        self,
        *,
        text: str | None = None,
        tenant: str = DEFAULT_TENANT,
        limit: int = 100,
        before: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[SessionSummary]:
        """The latest updated first. `text` is in the name or first input. `before` is a session's `cursor`."""
        where = replace(_chosen(tenant, filters, text, limit), text=text)
        if position := None if before is None else session_position(before):
            check_names(tenant=tenant, before=position[1])
        return await titled_sessions(self.store, tenant, where, position)

    async def count(
        self, listing: Listing = "runs", *, tenant: str = DEFAULT_TENANT, **filters: Unpack[Filters]
    ) -> int:
        """How many runs, interrupts, decisions, sessions or jobs there are to list."""
        if listing not in get_args(Listing):
            raise InvalidInput(f"What can be counted is {', '.join(get_args(Listing))}.")
        return await self.store.count(listing, replace(_chosen(tenant, filters), unfinished=listing == "interrupts"))

    async def usage(self, *, tenant: str = DEFAULT_TENANT, session: str | None = None) -> Usage:
        """What a tenant's stored runs have used, or one session's, so far."""
        check_names(tenant=tenant, session=session)
        return await self.store.usage(tenant, session)

    async def summary(self, run_id: str, *, tenant: str = DEFAULT_TENANT) -> RunSummary:
        return (await self._summaries([await self._find(tenant, run_id)]))[0]

    async def children(self, run_id: str, *, tenant: str = DEFAULT_TENANT) -> list[RunSummary]:
        """The runs that this one has spawned, oldest first."""
        row = await self._find(tenant, run_id)
        return await self._summaries(await self.store.children(row.key) if row.has_children else [])

    async def _summaries(self, rows: list[RunRow]) -> list[RunSummary]:
        live = await self.store.usage_so_far([row.key for row in rows if row.status == "running"])
        for row in rows:
            if row.has_children and row.key in live:
                live[row.key] = await trees.usage_so_far(self.store, row)
        return [
            replace(RunSummary.of(row), usage=live[row.key]) if row.key in live else RunSummary.of(row) for row in rows
        ]

    async def interrupts(
        self,
        run_id: str | None = None,
        *,
        kind: InterruptKind | None = None,
        tool: str | None = None,
        text: str | None = None,
        tenant: str = DEFAULT_TENANT,
        limit: int = 100,
        after: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[Interrupt]:
        """The inbox: what waits for an answer, oldest first. `text` is in the `info`, or is the run's id.

        For the next page, `after` is the last one's "RUN_ID:ID". One run's come all at once, with its children's.
        """
        where = replace(_chosen(tenant, filters, text, limit), unfinished=True)
        search = InterruptSearch(kind, tool, text)
        if run_id is not None:
            inbox = await self.store.inbox((row := await self._find(tenant, run_id)).key, "untaken")
            waiting = [raised for raised in inbox.interrupts if raised.needs_person]
            own = [raised.interrupt(run_id) for raised in waiting if search.matches(run_id, raised)]
            return own + await trees.interrupts_below(self.store, row, search.matches)
        where = replace(where, after_interrupt=await self._interrupt_position(tenant, after))
        return [raised.interrupt(run) for run, raised in await search.find(self.store.open_interrupts, where)]

    async def decisions(
        self,
        *,
        kind: InterruptKind | None = None,
        tool: str | None = None,
        text: str | None = None,
        tenant: str = DEFAULT_TENANT,
        limit: int = 100,
        after: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[Decision]:
        """Who decided what, the newest run first. As `interrupts`, but `text` is also looked for in the answer."""
        where = _chosen(tenant, filters, text, limit)
        where = replace(where, after_interrupt=await self._interrupt_position(tenant, after))
        found = await InterruptSearch(kind, tool, text).find(self.store.answered_interrupts, where)
        return [Decision.of(run, raised) for run, raised in found]

    async def _interrupt_position(self, tenant: str, after: str | None) -> tuple[str, str] | None:
        if after is None:
            return None
        run, _, interrupt = after.rpartition(":")
        if not (run and interrupt.isalnum()):
            raise InvalidInput("after is RUN_ID:INTERRUPT_ID, of the last interrupt on the previous page.")
        return (await self._find(tenant, run)).run_id, interrupt

    async def history(
        self, session: str, *, role: Role | None = None, text: str | None = None, tenant: str = DEFAULT_TENANT
    ) -> list[Message]:
        """The root agent's messages in a session, as its next turn would see them."""
        check_names(tenant=tenant, session=session, text=text)
        if role not in (None, *get_args(Role)):
            raise InvalidInput(f"A role is one of {', '.join(get_args(Role))}.")
        return [
            each
            for each in history_of(await self.store.past(tenant, session))
            if role in (None, each.role)
            and (text is None or text in each.text or any(text in result.text for result in each.tool_results))
        ]

    async def files(self, run_id: str, *, tenant: str = DEFAULT_TENANT) -> dict[str, str | bytes]:
        """The workspace, by path, as this run has left it so far. A sandbox's binary files are bytes."""
        return (await stored_files(self.store, await self._top(tenant, run_id))).contents()

    async def changes(self, run_id: str, *, tenant: str = DEFAULT_TENANT) -> dict[str, Entry]:
        """The workspace as changes to a folder: with modes, links and deletions, and without offloaded results."""
        entries = (await stored_files(self.store, await self._top(tenant, run_id))).entries()
        return {path: each for path, each in entries.items() if is_file_path(path) and not OFFLOADED.fullmatch(path)}

    async def memory(self, scope: str, *, tenant: str = DEFAULT_TENANT) -> dict[str, str]:
        """The notes that `Memory` keeps for this scope, by name."""
        check_names(tenant=tenant, scope=scope)
        return (await self.store.memory(tenant, scope)).notes

    async def messages(self, run_id: str, *, tenant: str = DEFAULT_TENANT) -> list[Message]:
        """The root agent's messages as far as this run got, after those of its session's earlier runs."""
        row = await self._find(tenant, run_id)
        return history_of(await self.store.turn(row.key), history_of(await past_of(self.store, row, ROOT_SCOPE)))

    async def requests(
        self, run_id: str, *, address: str | None = None, tenant: str = DEFAULT_TENANT
    ) -> list[RecordedRequest]:
        """What a run's models were asked, in the order of their replies. `address` picks one step, or all below it."""
        requests = (await Transcript.read(self.store, await self._find(tenant, run_id))).requests
        return [request for request in requests if address is None or is_within(request.address, address)]

    @overload
    async def trajectory(
        self, run_id: str, *, format: Literal["openai"] = ..., tenant: str = ...
    ) -> list[Conversation]: ...
    @overload
    async def trajectory(self, run_id: str, *, format: Literal["atif"], tenant: str = ...) -> dict[str, Any]: ...
    async def trajectory(self, run_id: str, *, format: str = "openai", tenant: str = DEFAULT_TENANT) -> Any:
        """What each agent's model saw and said: as conversations of Chat Completions, or as one ATIF document."""
        if format not in ("openai", "atif"):
            raise InvalidInput('A trajectory\'s format is "openai" or "atif". For Parquet, use `greenroom export`.')
        transcript = await Transcript.read_tree(self.store, await self._find(tenant, run_id))
        return atif_of(transcript) if format == "atif" else [each for each, _ in transcript.conversations()]

    async def compare(self, a: str, b: str, *, tenant: str = DEFAULT_TENANT) -> Comparison:
        """Two scored jobs, row by row, with each score's paired difference: b's mean less a's."""
        check_names(tenant=tenant, a=a, b=b)
        return await comparison_of(self.store, tenant, a, b)

    async def _find(self, tenant: str, run_id: str) -> RunRow:
        check_names(tenant=tenant, run_id=run_id)
        if row := await self.store.find(tenant, run_id):
            return row
        raise RunNotFound(f"There is no run {run_id!r}. Check the id, the store and the tenant.")

    async def _top(self, tenant: str, run_id: str) -> RunRow:
        row = await self._find(tenant, run_id)
        return row if row.parent is None else (await self.store.lineage(row.key))[0]

    async def _find_job(self, tenant: str, job_id: str) -> StoredJob:
        check_names(tenant=tenant, job_id=job_id)
        return await required_job(self.store, tenant, job_id)


def _chosen(tenant: str, filters: Filters, text: str | None = None, limit: int = 0) -> RunFilter:
    where = run_filter(tenant, filters)
    check_names(tenant=tenant, root=where.root, session=where.session, job=where.job, text=text)
    require_whole("limit", limit, 0, InvalidInput)
    return replace(where, limit=min(limit, 1 << 62))

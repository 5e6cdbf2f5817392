"""What can be done with stored runs without their code."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from os import PathLike
from typing import Any, NoReturn, Self, Unpack
from uuid import uuid4
from zlib import crc32

from greenroom.compose.runnable import Runnable
from greenroom.core import clock
from greenroom.core.callbacks.handlers import Registered
from greenroom.core.codec import PLAIN, Coder
from greenroom.core.futures import cancel_and_wait
from greenroom.core.journal.inbox import CancelMode, CancelNote, Note, PauseNote
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.journal.records import Ended
from greenroom.core.options import check_names, require_known, require_seconds
from greenroom.core.steps.waits import new_signal
from greenroom.jobs.scoring import scores_job
from greenroom.redaction.redactor import Redactor
from greenroom.runner.client import trees
from greenroom.runner.client.answers import AnswerChecker
from greenroom.runner.client.job_results import JobItem, JobSummary, cancel_rows, items_of, summary_of
from greenroom.runner.client.link import Link
from greenroom.runner.client.monitor import Monitor
from greenroom.runner.client.reading import StoreReader
from greenroom.runner.client.run import Result, Run, RunStart
from greenroom.runner.client.submit import OnBusy, RegisteredRoot, RunOptions, new_run, require_same
from greenroom.runner.coordinator.service import Coordinator
from greenroom.runner.host import LocalHost
from greenroom.runner.wire import Settings
from greenroom.runner.worker import Catalog
from greenroom.schema.errors import Failure, GreenroomError, InvalidInput, SessionBusy
from greenroom.stores import locate, open_store
from greenroom.stores.entities import WORKING, Claimant, NewRun, RunFilter, RunRow, Settlement, Write
from greenroom.stores.protocol import Store
from greenroom.stores.queries import created_of

_CANCEL_MODES = ("now", "safe_point", "after_model", "after_tools")


class Operations(StoreReader):
    """A client of a store, which submits, lists, reads, answers and cancels runs with no Ray. A Runner is one too."""

    # The code that this process has, which lets it check and read more. A Runner has its own.
    _catalog = Catalog({})
    _version: str | None = None

    def __init__(self, store: str | PathLike[str] | None = None) -> None:
        # Where the store is, whether or not it exists yet.
        self.location = locate(store)
        self._opened: tuple[Store, list[Link]] | None = None
        self._cleanup = AsyncExitStack()
        self._following: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        if self._opened:
            raise GreenroomError("This Runner is already open.")
        async with AsyncExitStack() as cleanup:
            store = await self._open_store()
            cleanup.push_async_callback(store.close)
            cleanup.push_async_callback(lambda: cancel_and_wait(self._following))
            self._opened = store, await self._open_links(store, cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __enter__(self) -> NoReturn:
        raise InvalidInput("Write `async with`, not `with`. A script with one run can call Runner(...).run_sync(...).")

    def __exit__(self, *exception: object) -> None: ...

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self._cleanup.aclose()
        finally:
            self._opened = None

    async def _open_store(self) -> Store:
        """A connection for the loop that calls: the caller has one, and so has the local host's coordinator."""
        return await open_store(self.location)

    async def _open_links(self, store: Store, cleanup: AsyncExitStack) -> list[Link]:
        # This link runs nothing, so it must not call a Runner's deps factory.
        link = Link(LocalHost(Catalog({}), self._open_store), Settings(self.location, Claimant(uuid4().hex)), Monitor())
        cleanup.push_async_callback(link.close)
        await link.open((), ())
        return [link]

    @property
    def store(self) -> Store:
        return self._require_open()[0]

    def link(self, tenant: str, run_id: str) -> Link:
        """The turns of a session may land on different shards: the store keeps them in order."""
        links = self._require_open()[1]
        return links[crc32(ascii((tenant, run_id)).encode()) % len(links)] if len(links) > 1 else links[0]

    def output_codec(self, root: str) -> Coder[Any]:
        """Without a root's code, its output is plain data."""
        return found.reply_codec if (found := self._catalog.definition(root)) else PLAIN

    def _require_open(self) -> tuple[Store, list[Link]]:
        if self._opened is None:
            raise GreenroomError("Open the Runner first: `async with Runner(agent) as runner:`, or use run_sync.")
        return self._opened

    def submit(self, root: str, input: Any, **options: Unpack[RunOptions]) -> Run[Any]:
        """Queue a run for the workers of the root with this name. It takes the options of `Runner.run`."""
        tenant = check_run_options("submit", options)
        check_names(tenant=tenant, root=root)
        if options.get("callbacks"):
            raise InvalidInput("A submitted run takes no callbacks. Give them to the Runner of its workers.")
        options["run_id"] = run_id = options.get("run_id") or secrets.token_hex(8)

        async def begin() -> RunStart:
            receiver = await self._receiver(root)
            version = receiver.version if isinstance(receiver, RegisteredRoot) else self._version
            new = replace(new_run(receiver, version, input, options), submitted=True)
            return RunStart(await self._record(new, options.get("on_busy", "reject")), 0, ())

        run = self._handle(tenant, run_id, begin)
        run.task.add_done_callback(run.warn_if_unrecorded)
        return run

    def attach(self, run_id: str, *, after: int = 0, tenant: str = DEFAULT_TENANT) -> Run[Any]:
        """Follow a run from a cursor, wherever it is running, without taking it over."""
        if not isinstance(after, int) or after < 0:
            raise InvalidInput("after is the cursor of an event, or 0 for the start of the run.")

        async def begin() -> RunStart:
            return RunStart(await self._find(tenant, run_id), after, ())

        return self._handle(tenant, run_id, begin)

    async def answer(self, run_id: str, answers: Mapping[str, Any], *, tenant: str = DEFAULT_TENANT) -> None:
        """Record answers, all or none. The run's owner takes them up; if it has none, a worker or its Runner does."""
        await self._answer(await self._find(tenant, run_id), answers)

    async def send(
        self, run_id: str, name: str, value: Any = None, *, id: str | None = None, tenant: str = DEFAULT_TENANT
    ) -> bool:
        """Send a message for the run's `ctx.receive(name)`. False if it has already been sent one with this `id`."""
        row = await self._find(tenant, run_id)
        signal = new_signal(name, value, uuid4().hex if id is None else id, (await self._checker_for(row)).redactor)
        is_new = await self.store.signal(row.key, signal)
        self.link(tenant, run_id).tell(Coordinator.deliver, tenant, run_id)
        return is_new

    async def cancel(
        self,
        run_id: str,
        *,
        tenant: str = DEFAULT_TENANT,
        mode: CancelMode = "now",
        timeout: float | None = 30,
        reason: str = "",
    ) -> Result[Any]:
        """End a run for good, wherever it is running. One that has completed is left as it is."""
        if mode not in _CANCEL_MODES:
            raise InvalidInput(f"A cancel's mode is one of {', '.join(_CANCEL_MODES)}.")
        escalate_at = _after(timeout)
        if not isinstance(reason, str):
            raise InvalidInput("A cancel's reason is text.")

        async def begin() -> RunStart:
            while (row := await self._find(tenant, run_id)).status not in ("completed", "cancelled"):
                told = (await self._checker_for(row)).redactor.text(reason) if reason else "The run was cancelled."
                if row.status == "failed" and not row.stuck:
                    await self._cancel_failed(row, told)
                elif await self._send(row, CancelNote(mode, told, escalate_at)) or row.stuck:
                    return RunStart(row, 0, (*WORKING, "failed") if row.stuck else WORKING)
            return RunStart(row, 0, ())

        return await self._handle(tenant, run_id, begin)

    async def pause(self, run_id: str, *, tenant: str = DEFAULT_TENANT, timeout: float | None = None) -> Result[Any]:
        """Bring a running or waiting run to a breakpoint, which `Approve()` passes. Any other run is left as it is."""
        escalate_at = _after(timeout)

        async def begin() -> RunStart:
            row = await self._find(tenant, run_id)
            if row.status not in ("running", "waiting"):
                return RunStart(row, 0, ())
            while True:
                await self._send(row, PauseNote(row.cursor, escalate_at))
                # A run that began to wait just before the note came would take it for an old one.
                seen, row = row.cursor, await self._find(tenant, run_id)
                endings = await self.store.records(row.key, row.cursor - 1, 1) if row.cursor != seen else []
                if not any(each.read(Ended).status == "waiting" for each in endings):
                    return RunStart(row, 0, WORKING)

        return await self._handle(tenant, run_id, begin)

    async def job_items(self, job_id: str, *, tenant: str = DEFAULT_TENANT) -> AsyncIterator[JobItem[Any]]:
        """An item for each of a job's samples that has paused, ended or been refused."""
        async for item in items_of(self, await self._find_job(tenant, job_id)):
            yield item

    async def cancel_job(self, job_id: str, *, tenant: str = DEFAULT_TENANT) -> JobSummary:
        """Take the rows that have not begun out of the queue, and cancel those that are at work or paused."""
        if (await self.job(job_id, tenant=tenant)).state != "finished":
            await cancel_rows(self, await self._find_job(tenant, job_id))
        return await summary_of(self.store, tenant, job_id)

    async def clear_memory(self, scope: str, *, tenant: str = DEFAULT_TENANT) -> None:
        """Delete a scope's notes. The runs that wrote or read them keep their records until they are pruned."""
        check_names(tenant=tenant, scope=scope)
        await self.store.clear_memory(tenant, scope)

    async def prune(self, older_than: timedelta, *, job: str | None = None, tenant: str = DEFAULT_TENANT) -> int:
        """Delete finished runs, and return how many. A tree, a session or a job goes only once all its runs can.

        A job that was stopped before the end of its rows stays. `job` prunes that one job, even so.
        """
        check_names(tenant=tenant, job=job)
        if not isinstance(older_than, timedelta) or older_than < timedelta():
            raise InvalidInput("older_than is an age, such as timedelta(days=30).")
        count = await self.store.prune(tenant, before := time.time() - older_than.total_seconds(), job)
        scoring = job and await self.store.job(tenant, scores_job(job))
        if job and scoring and scoring.holds_scores and await self.store.job(tenant, job) is None:
            count += await self.store.prune(tenant, before, scoring.job_id)
        return count

    def _handle(self, tenant: str, run_id: str, begin: Callable[[], Awaitable[RunStart]]) -> Run[Any]:
        self._require_open()
        run: Run[Any] = Run(self, tenant, run_id, begin)
        self._following.add(run.task)
        run.task.add_done_callback(self._following.discard)
        return run

    async def _receiver(self, root: str) -> Runnable[Any, Any] | RegisteredRoot:
        if root in self._catalog.roots:
            return self._catalog.roots[root]
        if root in (roots := await self.store.roots()):
            return RegisteredRoot(roots[root])
        known = f"The roots in this store: {', '.join(roots)}." if roots else "Check the store."
        raise InvalidInput(f"No worker has ever served {root!r}. Start one with `greenroom worker`. {known}")

    async def _record(self, new: NewRun, on_busy: OnBusy, callbacks: Registered = ()) -> RunRow:
        """Put a new run in the store, or find the same one there."""
        link = self.link(new.tenant, new.run_id)
        while not (row := await link.ask(Coordinator.start, new, link.pickled(callbacks))):
            if row := await self.store.find(new.tenant, new.run_id):
                await require_same(self.store, new, row)
                break
            holders = await self.store.runs(RunFilter(new.tenant, session=new.session, unfinished=True))
            if holders and on_busy != "supersede":
                raise SessionBusy(
                    f"Session {new.session!r} is held by run {holders[-1].run_id} ({holders[-1].status}). "
                    'Resume or cancel it, or set on_busy (--on-busy) to "queue" or "supersede".'
                )
            for holder in holders:
                await self.cancel(holder.run_id, tenant=new.tenant, reason="A newer turn superseded the run.")
        return row

    async def _checker_for(self, row: RunRow) -> AnswerChecker:
        """Without a run's code its text cannot be redacted, and so is refused."""
        if root := self._catalog.roots.get(row.top_root):
            return AnswerChecker(root.redactor, self._catalog.answer_checks(row.root))
        created = await created_of(self.store, row)
        return AnswerChecker(Redactor((_refuse_text,) if created.redacted else ()))

    async def _answer(
        self, row: RunRow, answers: Mapping[str, Any], owner: str | None = None, notes: Sequence[Note] = ()
    ) -> None:
        own, accepted = (await self.store.inbox(row.key, "untaken")).interrupts, {}
        if isinstance(answers, Mapping) and answers.keys() - {each.id for each in own}:
            # An answer may be repeated, or be for a child.
            own, answers = (await self.store.inbox(row.key)).interrupts, dict(answers)
            for child, raised in await trees.askers(self.store, row, answers.keys() - {each.id for each in own}):
                given = {each.id: answers.pop(each.id) for each in raised if each.id in answers}
                accepted[child.key] = (await self._checker_for(child)).accept(child.run_id, given, raised)
        accepted[row.key] = (await self._checker_for(row)).accept(row.run_id, answers, own)
        await self.store.answer_tree(accepted, owner, [(row.key, note) for note in notes])
        self._nudge(row, owner)

    async def _cancel_failed(self, row: RunRow, reason: str) -> None:
        """Add an ending without claiming the run, whose session may have moved on. A run that has changed is left."""
        (failed,) = await self.store.records(row.key, after=row.cursor - 1, limit=1)
        body = replace(failed.read(Ended), status="cancelled", error=Failure.cancelled(reason), with_parent=False)
        ending = replace(failed, payload=body, usage=None, seq=row.cursor + 1, at=time.time())
        withdrawn = [raised.id for raised in (await self.store.inbox(row.key, "untaken")).interrupts]
        settlement = Settlement("cancelled", ending, row.usage, row.inbox_count)
        await self.store.commit([Write(row.key, row.epoch, withdrawn=withdrawn, settlement=settlement)])

    async def _send(self, row: RunRow, note: Note) -> bool:
        """False if the run had already ended."""
        sent = await self.store.send(row.key, note)
        self._nudge(row, None)
        return sent

    def _nudge(self, row: RunRow, owner: str | None) -> None:
        """An owner in this process need not wait for its next look at the inbox."""
        self.link(row.tenant, row.run_id).tell(Coordinator.nudge, row.tenant, row.run_id, owner is None)


def _after(timeout: float | None) -> float | None:
    require_seconds("timeout", timeout, InvalidInput)
    return None if timeout is None else clock.now() + timeout


def _refuse_text(_: str) -> str:
    raise InvalidInput(
        "This run's text is redacted, which needs its code. Leave out the reason, value or arguments, "
        "or send them through its Runner, as `greenroom resume` does."
    )


def check_run_options(method: str, options: RunOptions) -> str:
    """Return the tenant."""
    require_known(method, options, RunOptions.__annotations__, InvalidInput)
    tenant = options.get("tenant", DEFAULT_TENANT)
    check_names(tenant=tenant, run_id=options.get("run_id"), session=options.get("session"))
    return tenant

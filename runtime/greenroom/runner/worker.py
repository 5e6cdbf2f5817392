"""What runs in an agent, ToolsNode or tool worker actor: it serves steps for the coordinator."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

from cachetools import LRUCache

from greenroom.compose.runnable import Runnable
from greenroom.compose.tools.node import ToolDiscovery, ToolsNode
from greenroom.core.addresses import name_of
from greenroom.core.callbacks.handlers import CallbackDispatcher, Registered, Serialise
from greenroom.core.codec import Coder, unpack
from greenroom.core.frame import Environment, Frame, Scope
from greenroom.core.functions import call_here
from greenroom.core.journal.protocol import Channel, Journal, KeptSnapshot, ServiceMethod
from greenroom.core.journal.recorder import Migration, Recorder
from greenroom.core.journal.records import Past, Record, Snapshot, Stopped
from greenroom.core.placement import AnswerCheck, Call, Placement
from greenroom.core.resources import Resources
from greenroom.core.signals import Halt
from greenroom.core.steps.identity import Program
from greenroom.core.steps.step import attempt
from greenroom.core.streams import JOINERS, MERGERS
from greenroom.limits.budget import Budget
from greenroom.limits.permits import WorkerPermits, worker_permits
from greenroom.runner.coordinator.tasks import WorkerConnection
from greenroom.runner.definitions import Spawnables
from greenroom.runner.wire import Assignment, Delta, Mailbox, Reply, TaskUpdate, ToWorker
from greenroom.schema.errors import Failure, GreenroomError, HostError, Misfit

Args = TypeVarTuple("Args")
T = TypeVar("T")
MAX_UNCOMMITTED = 256
# For each worker, the room for the snapshots of long conversations that have paused, counted as they are stored.
MAX_KEPT_SNAPSHOT_BYTES = 16 << 20
_KeptSnapshots = LRUCache[tuple[str, int], KeptSnapshot]
_TaskRequest = Callable[[WorkerConnection, int, *Args], Awaitable[T]]
_Serve = Callable[[Assignment, "_TaskJournal"], Coroutine[Any, Any, None]]


@dataclass
class Catalog:
    """The definitions under a Runner's roots, parents first. Each worker gets them once."""

    roots: dict[str, Runnable[Any, Any]]
    deps: Callable[[], Any] | None = None
    migrate: Migration | None = None
    callbacks: Registered = ()

    def __post_init__(self) -> None:
        # An actor that gets definitions by value has not run the program's register_ calls.
        self.joiners, self.mergers = JOINERS, MERGERS
        self._trees = {name: root.tree() for name, root in self.roots.items()}
        self.definitions = list({id(each): each for tree in self._trees.values() for each in tree}.values())
        # What any worker can serve, given its `uid`.
        self.units = {
            each.uid: each for each in self.definitions if isinstance(each, Runnable | ToolsNode | ToolDiscovery)
        }
        self.spawnables = {name: Spawnables(root, list(self.roots.values())) for name, root in self.roots.items()}

    def definition(self, root: str) -> Runnable[Any, Any] | None:
        """What a run with this root runs. A child's root is a path."""
        with suppress(KeyError):
            return self.roots.get(root) or self.spawnables[name_of(root.partition("/")[0])].at(root)
        return None

    def answer_checks(self, root: str) -> list[AnswerCheck]:
        tree = self._trees.get(root) or (found.tree() if (found := self.definition(root)) else [])
        return [check for definition in tree for check in definition.answer_checks()]

    def child_placements(self) -> dict[str, Placement]:
        declared = (each for spawnables in self.spawnables.values() for each in spawnables.declared.items())
        return {path: each.placement for path, each in declared if each.has_own_actor or each in self.roots.values()}

    def placements(self) -> list[Placement]:
        found = (each for definition in self.definitions for each in definition.placements())
        return list(dict.fromkeys([*(root.placement for root in self.roots.values()), *found]))


class Worker(ToWorker):
    """The server of steps in one actor. It holds nothing that the store cannot rebuild.

    `has_children` says whether processes that its steps started are alive. Only a process of its own can tell.
    """

    def __init__(
        self,
        name: str,
        placement: Placement,
        catalog: Catalog,
        deps: Any,
        serialise: Serialise | None = None,
        has_children: Callable[[], bool] = lambda: False,
    ) -> None:
        self._has_children = has_children
        self._dispatcher = CallbackDispatcher(catalog.callbacks, serialise)
        self._name, self._placement, self._catalog = name, placement, catalog
        self._roots = {
            name: (Recorder(root.redactor, catalog.migrate), Program(root, deps))
            for name, root in catalog.roots.items()
        }
        self._tasks: dict[int, _TaskJournal] = {}
        self._mailbox: Mailbox | None = None
        self._connected = asyncio.Event()
        self._resources = Resources()
        self._permits = WorkerPermits()
        self._kept: _KeptSnapshots = LRUCache(MAX_KEPT_SNAPSHOT_BYTES, lambda snapshot: snapshot.size)
        JOINERS.update(catalog.joiners)
        MERGERS.update(catalog.mergers)
        if hosted := catalog.units.get(placement.uid):
            hosted.prepare()

    async def connect(self, mailbox: Mailbox) -> None:
        """Serve a coordinator, which may be the successor of one that died."""
        if self._mailbox:
            self._mailbox.close()
            self._sever(self._mailbox)
        self._mailbox, mailbox.handler = mailbox, self
        mailbox.closed.add_done_callback(lambda _: self._sever(mailbox))
        held = [journal.assignment for journal in self._tasks.values() if journal.assignment.call.is_effect]
        self._connected.set()
        self._permits.connect(mailbox)
        await mailbox.ask(WorkerConnection.hello, self._name, self._placement, held)

    def _sever(self, mailbox: Mailbox) -> None:
        """Effects run on, and the next coordinator gets their outcomes. All else will be replayed."""
        for journal in self._tasks.values():
            if journal.mailbox is mailbox and not journal.assignment.call.is_effect:
                journal.running.cancel()

    def abort(self) -> list["asyncio.Task[None]"]:
        """Stop at once, as a killed process would."""
        tasks = [journal.running for journal in self._tasks.values()]
        self._tasks.clear()
        if self._mailbox:
            self._mailbox.close()
        for task in tasks:
            task.cancel()
        return tasks

    def assign(self, assignment: Assignment) -> None:
        assert self._mailbox is not None
        journal = _TaskJournal(self._mailbox, assignment, self._catalog, self._serve, self._kept)
        self._tasks[assignment.task] = journal
        journal.running.add_done_callback(partial(self._forget, assignment))

    def update(self, task: int, update: TaskUpdate) -> None:
        if journal := self._tasks.get(task):
            journal.take(update)

    def note_throttling(self, endpoint: str) -> None:
        self._permits.throttling.add(endpoint)

    async def ping(self) -> None:
        pass

    async def settle(self) -> None:
        await asyncio.gather(self._dispatcher.settle(), self.close())

    async def close(self) -> None:
        """End the connections and processes that steps have kept open."""
        await self._resources.close()

    def _forget(self, assignment: Assignment, task: "asyncio.Task[None]") -> None:
        """Report for a task that could not do so itself, such as one that was cancelled before it first ran."""
        if self._tasks.pop(assignment.task, None) and self._mailbox and (task.cancelled() or task.exception()):
            unstarted = assignment.intent.then(Stopped()) if task.cancelled() else None
            self._mailbox.tell(WorkerConnection.finish, assignment.task, unstarted)

    async def _serve(self, assignment: Assignment, journal: "_TaskJournal") -> None:
        intent, call, run = assignment.intent, assignment.call, assignment.run
        if (unit := self._catalog.units.get(call.unit) or self._catalog.definition(call.unit)) is None:
            gone = f"The child {call.unit!r} no longer exists. Resume the run with the code that started it."
            outcome = intent.then(Stopped(error=Failure(Misfit.code, gone)))
            journal.mailbox.tell(WorkerConnection.finish, assignment.task, outcome)
            return
        takes: Coder[Any] = unit.request_codec
        gives: Coder[Any] = unit.reply_codec
        shared = *self._roots[run.root], self._dispatcher, self._resources
        env = Environment(run, unpack(run.values), journal, *shared)
        callbacks = self._dispatcher.unpack(call.callbacks) if call.callbacks else self._catalog.callbacks
        seen = call.agent, None, callbacks, unpack(call.outputs) if call.outputs else {}, call.must_finish
        frame = Frame(env, Scope(intent.address, intent.failures), intent.address, 0, *seen)
        worker_permits.set(self._permits)

        def request() -> Any:
            return frame.rebuild(takes, unpack(call.request))

        def work(inside: Frame) -> Awaitable[Any]:
            return unit.serve(request(), inside)

        outcome = await attempt(frame, intent, gives, work, lambda: unit.describe(request()))
        journal.end()
        if not call.is_effect:
            journal.mailbox.tell(WorkerConnection.finish, assignment.task, outcome)
            return
        if call.placement.role == "timed" and journal.cancel_mode == "now" and self._has_children():
            # The call has not stopped while a process of its making may be at work. Silence gets this worker killed.
            await asyncio.Event().wait()
        while assignment.task in self._tasks:
            await self._connected.wait()
            mailbox = self._mailbox or journal.mailbox
            # A pause or a stop is only as good as the records before it, which a dead coordinator may have lost.
            sound = mailbox is journal.mailbox or outcome.phase in ("done", "failed")
            # Whatever a call made of being cut off, it cannot know how far its effect came.
            known = outcome if sound and not journal.timed_out else None
            with suppress(GreenroomError):
                await mailbox.ask(WorkerConnection.finish, assignment.task, known)
                return
            if not mailbox.closed.done():
                return
            if mailbox is self._mailbox:
                self._connected.clear()


class _TaskJournal(Journal):
    """The journal of one task, which its coordinator writes."""

    def __init__(
        self, mailbox: Mailbox, assignment: Assignment, catalog: Catalog, serve: _Serve, kept: _KeptSnapshots
    ) -> None:
        super().__init__()
        self.mailbox, self.assignment, self.ended = mailbox, assignment, False
        self._task, self._catalog, self._uncommitted = assignment.task, catalog, 0
        if assignment.call.is_once or assignment.call.within_once:
            self.once.add(assignment.intent.address)
        self._kept = kept
        self.timed_out, self._timer = False, None
        self._apply(assignment.update)
        self.running = asyncio.create_task(serve(assignment, self))
        if (call := assignment.call).timeout and call.placement.role == "timed":
            self._timer = asyncio.get_running_loop().call_later(call.timeout, self._time_out)

    def end(self) -> None:
        self.ended = True
        if self._timer:
            self._timer.cancel()

    def _time_out(self) -> None:
        self.timed_out = True
        self._stop()

    def take(self, update: TaskUpdate) -> None:
        if update.cancel_mode == "now":
            if update.grace:
                asyncio.get_running_loop().call_later(update.grace, self._stop)
                self.after_effects(self._stop)
            else:
                self._stop()
            update = replace(update, cancel_mode=self.cancel_mode)
        self._apply(update)

    def _stop(self) -> None:
        if self.cancel_mode != "now" and not self.ended:
            self.running.cancel()
        self.cancel_mode = "now"

    def _apply(self, update: TaskUpdate) -> None:
        self.cancel_mode = "now" if self.timed_out else update.cancel_mode
        self.subscription, self.pausing = update.subscription, update.pausing
        self.limited, self.deadline = update.limited, update.deadline
        for text in self.speaking:
            text.show()
        if update.interrupts:
            self.learn(update.interrupts)

    def append(self, record: Record) -> None:
        self._uncommitted += 1
        self.mailbox.tell(WorkerConnection.append, self._task, record)

    async def commit(self) -> None:
        self._uncommitted = 0
        await self._ask(WorkerConnection.commit)

    async def keep_pace(self) -> None:
        if self._uncommitted > MAX_UNCOMMITTED:
            await self.commit()

    def save(self, snapshot: Snapshot) -> None:
        self.mailbox.tell(WorkerConnection.save, self._task, snapshot)

    async def keep(self, snapshot: KeptSnapshot) -> None:
        # Once the records before it are in the store, it is as good as a stored one, whatever happens next.
        await self.commit()
        if snapshot.size <= self._kept.maxsize:
            self._kept[self.assignment.run.salt, snapshot.scope] = snapshot

    async def load(self, scope: int) -> tuple[Snapshot | None, list[Record]]:
        kept = self._kept.pop((self.assignment.run.salt, scope), None)
        since = kept.round if kept else 0
        stored, records = await self._ask(WorkerConnection.load, scope, since)
        return stored or kept, records

    async def earlier_turns(self, since: str | None) -> Past:
        return await self._ask(WorkerConnection.earlier_turns, since)

    async def request(self, method: ServiceMethod[*Args, T], *args: *Args) -> T:
        service, name = method.__qualname__.split(".")
        return cast(T, await self._ask(WorkerConnection.request, service, name, args))

    async def reserve(self, address: str, counts: Sequence[int]) -> None:
        if self.limited:
            await self.request(Budget.reserve, self.assignment.run.in_tree(address), counts)

    def show(self, address: str, agent: str, channel: Channel, offset: int, text: str) -> bool:
        if not self.mailbox.congested:
            self.mailbox.tell(WorkerConnection.show, self._task, Delta(address, agent, channel, offset, text))
        return not self.mailbox.congested

    async def run_left(self) -> bool:
        with suppress(GreenroomError):
            return await self.mailbox.ask(WorkerConnection.run_left, self._task)
        return self.mailbox.closed.done()

    def path_of(self, definition: Any) -> str:
        return self._catalog.spawnables[self.assignment.run.root].path_of(definition)

    def workers_for(self, uid: str) -> "_TaskJournal | None":
        return self if uid in self._catalog.units else None

    async def dispatch(self, intent: Record, call: Call) -> Record | None:
        self._uncommitted = 0
        return self._outcome(await self._ask(WorkerConnection.dispatch, intent, call))

    async def join(self, intent: Record) -> Record | None:
        return self._outcome(await self._ask(WorkerConnection.join, intent))

    def _outcome(self, reply: Reply) -> Record | None:
        if reply.interrupts:
            self.learn(reply.interrupts)
        return reply.outcome

    async def _ask(self, method: _TaskRequest[*Args, T], *args: *Args) -> T:
        """Losing the coordinator or the store is no error for user code to catch and carry on from."""
        try:
            return await self.mailbox.ask(method, self._task, *args)
        except GreenroomError as error:
            raise Halt(Failure.of(error)) from None


async def make_deps(factory: Callable[[], Any] | None) -> Any:
    try:
        return factory and await call_here(factory)
    except Exception as error:
        failure = Failure.of(error)
        raise replace(failure, code=HostError.code, message=f"The deps factory raised {failure}").exception() from None

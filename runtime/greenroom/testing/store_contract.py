"""What every Store must do, as tests. They need an async test runner, and import none."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any, get_args

from greenroom.core.codec import pack
from greenroom.core.journal.inbox import SPENT, Answered, CancelNote, DeadlineNote, Signal, pack_entry
from greenroom.core.journal.records import Asked, Body, Done, Ended, Record, Snapshot, Wait, to_data
from greenroom.schema.errors import Conflict, InvalidAnswer, StoreError
from greenroom.schema.events import RunStatus
from greenroom.schema.interrupts import Approve, Reject
from greenroom.stores.entities import (
    WORKING,
    Claimant,
    NewRun,
    NewSamples,
    NoteWrite,
    Reach,
    RunFilter,
    RunRow,
    Settlement,
    StoredSchedule,
    TakenAnswer,
    Write,
)
from greenroom.stores.job_records import WORKERS, BudgetUse, Charge, SampleInfo, StoredJob
from greenroom.stores.protocol import Store

Pair = tuple[Store, Store]
_RACES = 10


class StoreContract:
    """The tests that a Store must pass.

    Subclass it as `TestX`, with a fixture `stores`: two separately opened handles on one empty store.
    """

    async def test_a_run_id_is_taken_once_in_each_tenant(self, stores: Pair) -> None:
        a, b = stores
        rows = await a.create("a", [_new("r"), _new("r"), _new("r", tenant="other")])
        assert [row is not None for row in rows] == [True, False, True]
        assert await b.create("b", [_new("r")]) == [None]
        assert await b.find("t", "r") == rows[0]
        assert await b.find("stranger", "r") is None

    async def test_records_come_back_exactly_and_a_repeated_commit_adds_nothing(self, stores: Pair) -> None:
        a, b = stores
        row = await _start(a, "r")
        values = ["\x00\ud800'?{now}", b"\xff" * 600, ["long" * 500] * 2, 1 << 80]
        records = [_record(seq, value=value) for seq, value in enumerate(values, 2)]
        for _ in range(2):
            assert await a.commit([Write(row.key, row.epoch, records)]) == ["written"]
        assert await b.records(row.key, after=1) == records
        assert await b.records(row.key, after=2, limit=1) == [records[1]]

    async def test_a_scope_is_read_from_its_snapshot_on(self, stores: Pair) -> None:
        a, b = stores
        row, scope = await _start(a, "r"), -(1 << 63)
        records = [Record(scope, number, "a/b", "step", "done", pack({}), seq=number + 2) for number in range(4)]
        snapshot = Snapshot(scope, 3, pack({"state": "x" * 1000}))
        await a.commit([Write(row.key, row.epoch, records, [Snapshot(scope, 2, pack({}))])])
        await a.commit([Write(row.key, row.epoch, snapshots=[snapshot])])
        assert await b.scope(row.key, scope) == (snapshot, [records[0], records[3]])
        assert await b.scope(row.key, scope, since=2) == (snapshot, [records[0], records[3]])
        assert await b.scope(row.key, scope, since=4) == (None, [records[0]])
        for _ in range(2):
            await a.commit([Write(row.key, row.epoch, superseded=[records[0].seq, records[3].seq])])
        assert (await b.scope(row.key, scope), await b.records(row.key, after=1)) == ((snapshot, []), records)

    async def test_a_live_lease_keeps_others_out_until_it_is_released(self, stores: Pair) -> None:
        a, b = stores
        await a.renew("a")
        row = await _start(a, "r")
        assert await b.claim(row.key, "b", WORKING) is None
        assert await b.owned("a") == {row.key: (row.epoch, 0, 0)}
        assert await b.runs(RunFilter(None, unowned=True)) == []
        await a.release("a")
        assert await b.claim(row.key, "b", WORKING)

    async def test_a_stale_owner_writes_nothing_and_spoils_no_group(self, stores: Pair) -> None:
        a, b = stores
        lost, kept = await _start(a, "lost"), await _start(a, "kept")
        assert await b.claim(lost.key, "b", WORKING)
        assert await a.commit([_ending(lost, "completed"), _ending(kept, "completed")]) == ["stale", "written"]
        assert len(await b.records(lost.key)) == 1

    async def test_only_a_parents_owner_makes_and_takes_its_children(self, stores: Pair) -> None:
        a, b = stores
        stale = await _start(a, "parent")
        child = replace(_new("child"), parent="parent", parent_epoch=stale.epoch)
        await a.create(None, [child])
        parent = await b.claim(stale.key, "b", WORKING)
        assert parent and parent.has_children
        assert await a.create(None, [replace(child, run_id="late")]) == [None]
        (row,) = await b.children(parent.key)
        assert await a.take_children(stale, [row]) is None
        assert await b.take_children(parent, [row]) == [replace(row, epoch=row.epoch + 1)]
        assert await a.commit([_ending(row, "completed")]) == ["stale"]

    async def test_what_is_sent_to_a_child_gives_its_whole_lineage_work(self, stores: Pair) -> None:
        a, b = stores
        top = await _start(a, "top")
        for name, parent in ("middle", "top"), ("leaf", "middle"):
            await a.create(None, [replace(_new(name), parent=parent, parent_epoch=1)])
        middle, leaf = await b.descendants(top.key)
        await a.commit([_ending(row, "waiting") for row in (leaf, middle, top)])
        await b.send(leaf.key, CancelNote("now", "No."), "b")
        assert [(row.parent, row.status, row.owner) for row in await a.lineage(leaf.key)] == [
            (None, "running", "b"),
            ("top", "running", None),
            ("middle", "running", None),
        ]

    async def test_one_of_two_claims_wins(self, stores: Pair) -> None:
        a, b = stores
        await asyncio.gather(a.renew("a"), b.renew("b"))
        for number in range(_RACES):
            row = await _start(a, f"r{number}", owner=None)
            claims = await asyncio.gather(a.claim(row.key, "a", WORKING), b.claim(row.key, "b", WORKING))
            assert claims.count(None) == 1

    async def test_a_session_has_one_holder_and_ordered_turns(self, stores: Pair) -> None:
        a, b = stores
        for turn in range(_RACES):
            rivals = [store.create("a", [_new(f"{turn}-{side}", "s", turn)]) for side, store in enumerate(stores)]
            (winner,) = [row for (row,) in await asyncio.gather(*rivals) if isinstance(row, RunRow)]
            await a.commit([_ending(winner, "completed")])
        assert [turn[0].read(Done).value for turn in (await b.past("t", "s")).turns] == list(range(_RACES))
        assert len((await b.past("t", "s", before=winner.key)).turns) == _RACES - 1
        assert len((await b.past("t", "s", since=winner.run_id)).turns) == 1
        assert len((await b.past("t", "s", since="unknown")).turns) == _RACES

    async def test_a_retried_turn_and_a_new_one_never_both_start(self, stores: Pair) -> None:
        a, b = stores
        for number in range(_RACES):
            failed = await _start(a, f"old{number}", f"s{number}")
            await a.commit([_ending(failed, "failed")])
            retried, (new,) = await asyncio.gather(
                a.claim(failed.key, "a", ["failed"]), b.create("b", [_new(f"new{number}", f"s{number}")])
            )
            assert (retried is None) != (new is None)

    async def test_queued_turns_start_in_order(self, stores: Pair) -> None:
        a, b = stores
        await a.renew("a")
        holder = await _start(a, "holder", "s")
        queued = [await _start(a, name, "s", queue=True) for name in ("first", "second")]

        async def statuses() -> list[str]:
            rows = await asyncio.gather(a.claim(queued[0].key, "a", ["queued"]), b.claim(queued[1].key, "a", WORKING))
            return [row.status for row in rows if row]

        assert await statuses() == ["queued", "queued"]
        await a.commit([_ending(holder, "completed")])
        assert await statuses() == ["running", "queued"]

    async def test_groups_in_opposite_orders_both_commit(self, stores: Pair) -> None:
        a, b = stores
        rows = [await _start(a, f"r{number}") for number in range(_RACES)]
        writes = [Write(row.key, row.epoch, [_record(2)]) for row in rows]
        forward, backward = await asyncio.gather(a.commit(writes), b.commit(writes[::-1]))
        assert forward == backward == ["written"] * _RACES

    async def test_the_first_answer_wins(self, stores: Pair) -> None:
        a, b = stores
        row = await _ask(a, [str(number) for number in range(_RACES)])
        for interrupt in map(str, range(_RACES)):
            yes, no = ({interrupt: Approve()}, {interrupt: Reject()})
            errors = await asyncio.gather(_error(a.answer(row.key, yes)), _error(b.answer(row.key, no)))
            assert set(errors) == {None, Conflict}
            await a.answer(row.key, no if errors[0] else yes)
        assert (await b.inbox(row.key)).inbox_count == _RACES

    async def test_answers_are_taken_all_or_none(self, stores: Pair) -> None:
        a, b = stores
        row, yes = await _ask(a, ["i", "withdrawn"]), Approve()
        await a.commit([Write(row.key, row.epoch, withdrawn=["withdrawn"])])
        answers = {row.key: {"i": yes, "withdrawn": yes}}
        assert await _error(b.answer_tree(answers, notes=[(row.key, DeadlineNote(1))])) is InvalidAnswer
        assert (await b.inbox(row.key)).notes == []
        assert [(run, each.id) for run, each in await b.open_interrupts(RunFilter("t"))] == [("r", "i")]
        assert await b.open_interrupts(RunFilter("other")) == []

    async def test_notes_arrive_with_their_answers(self, stores: Pair) -> None:
        a, b = stores
        row = await _ask(a, ["i"])
        for count in 1, 2:
            await a.answer_tree({row.key: {"i": Approve()}}, notes=[(row.key, DeadlineNote(count))])
            inbox = await b.inbox(row.key)
            assert (inbox.inbox_count, len(inbox.notes), inbox.interrupts[0].answer) == (count, count, Approve())

    async def test_answered_interrupts_are_listed_newest_first(self, stores: Pair) -> None:
        a, b = stores
        row = await _ask(a, ["first", "open", "last"])
        await a.answer(row.key, {"first": Approve(by="ana"), "last": Reject()})
        assert [each.id for _, each in await b.answered_interrupts(RunFilter("t"))] == ["last", "first"]
        ((run, rest),) = await b.answered_interrupts(RunFilter("t", after_interrupt=("r", "last")))
        assert (run, rest.answer) == ("r", Approve(by="ana"))
        assert [await b.count("decisions", RunFilter(tenant)) for tenant in ("t", "other")] == [2, 0]

    async def test_a_run_never_parks_on_an_unread_note(self, stores: Pair) -> None:
        a, b = stores
        for number in range(_RACES):
            row = await _start(a, f"r{number}")
            await asyncio.gather(a.commit([_ending(row, "paused")]), b.send(row.key, CancelNote("now", "No.")))
            assert [note.kind for note in (await a.inbox(row.key)).notes] == ["cancel"]
        assert len(await a.runs(RunFilter("t", ["running"]))) == _RACES

    async def test_an_ending_can_be_repeated_after_a_note_has_come(self, stores: Pair) -> None:
        a, b = stores
        row = await _start(a, "r")
        assert await a.commit([_ending(row, "paused")]) == ["written"]
        await b.send(row.key, CancelNote("now", "No."))
        assert await a.commit([_ending(row, "paused")]) == ["written"]
        assert [each.status for each in await b.runs(RunFilter("t"))] == ["running"]

    async def test_a_signal_is_taken_once_and_kept_in_order(self, stores: Pair) -> None:
        a, b = stores
        row, other = await _start(a, "r"), await _start(a, "other")
        signals = [_signal(number) for number in range(_RACES)]
        for signal in signals:
            assert sorted(await asyncio.gather(a.signal(row.key, signal), b.signal(row.key, signal))) == [False, True]
        assert await a.signal(other.key, signals[0]) and await a.signal(row.key, Signal("x", "other", b"\x01"))
        front = await b.signals(row.key, "n", 0, 3)
        assert [*front.values(), *(await b.signals(row.key, "n", max(front), 100)).values()] == signals
        assert len(front) == 3 and (await b.inbox(row.key)).inbox_count == _RACES + 1

    async def test_a_run_never_waits_on_an_unread_signal_or_ends_with_one_unseen(self, stores: Pair) -> None:
        a, b = stores
        for number in range(_RACES):
            row = await _start(a, f"waiting{number}")
            await asyncio.gather(a.commit([_ending(row, "waiting")]), b.signal(row.key, _signal(0)))
            row = await _start(a, f"ending{number}")
            ended, refusal = await asyncio.gather(
                a.commit([_ending(row, "completed")]), _error(b.signal(row.key, _signal(0)))
            )
            assert (ended, refusal) in ((["written"], Conflict), (["inbox_count"], None))
        assert await a.runs(RunFilter("t", ["waiting"])) == []

    async def test_a_signal_is_used_up_only_by_the_owner_and_with_its_wait(self, stores: Pair) -> None:
        a, b = stores
        row, (first, second) = await _start(a, "r"), map(_signal, range(2))
        assert await b.signal(row.key, first) and await b.signal(row.key, second)
        wait = _record(2, Asked("key", "question", wait=Wait(signal="n"), id="i"))
        write = Write(row.key, row.epoch, [wait], taken=[TakenAnswer("i", 1, first.answer, first.id)])
        assert await a.commit([replace(write, epoch=row.epoch + 1)]) == ["stale"]
        assert len(await b.signals(row.key, "n", 0, 10)) == 2
        for _ in range(2):
            assert await a.commit([write]) == ["written"]
        assert [*(await b.signals(row.key, "n", 0, 10)).values()] == [second]
        assert [each.answer for each in (await b.inbox(row.key)).interrupts] == [Answered(0)]
        assert not await b.signal(row.key, first)

    async def test_an_inbox_leaves_out_what_is_taken_or_spent(self, stores: Pair) -> None:
        a, b = stores
        row = await _ask(a, ids := ["spent", "taken", "answered", "open"])
        await b.answer(row.key, dict.fromkeys(ids[:3], Approve()))
        await a.commit([Write(row.key, row.epoch, taken=[TakenAnswer("spent", SPENT), TakenAnswer("taken", 1 << 40)])])
        for left_out, reach in enumerate(get_args(Reach)):
            assert [each.id for each in (await b.inbox(row.key, reach)).interrupts] == ids[left_out:]
        taken = (await b.inbox(row.key, "live")).interrupts[0]
        assert (taken.answer, taken.number) == (Approve(), 1 << 40)

    async def test_a_tick_is_moved_on_once(self, stores: Pair) -> None:
        a, b = stores
        schedule = StoredSchedule("t", "root", "daily", "0 0 * * *", "UTC")
        due, same = await asyncio.gather(a.next_tick(schedule, 1), b.next_tick(schedule, 2))
        assert due == same and due in (1, 2)
        for _ in range(_RACES):
            passed = due
            due, same = await asyncio.gather(a.next_tick(schedule, due + 1, due), b.next_tick(schedule, due + 2, due))
            assert due == same > passed and await a.next_tick(schedule, 1000, passed) == due
        assert await b.next_tick(replace(schedule, tenant="other"), 0.5) == 0.5

    async def test_a_fork_starts_with_its_records_and_answers(self, stores: Pair) -> None:
        a, b = stores
        new = _new("r")
        new.inherited, new.answers = [_record(2, Asked("key", "question", id="i"))], {"i": pack_entry(Answered(1))}
        (row,) = await a.create(None, [new])
        assert isinstance(row, RunRow) and await b.records(row.key, after=1) == new.inherited
        assert [each.answer for each in (await b.inbox(row.key)).interrupts] == [Answered(1)]

    async def test_pruning_takes_only_what_is_old_and_finished(self, stores: Pair) -> None:
        a, b = stores
        old = await _start(a, "old")
        await a.commit([_ending(old, "completed")])
        await a.commit([_ending(await _start(a, "recent"), "completed", at=100)])
        await a.commit([_ending(await _start(a, "paused"), "paused")])
        await a.commit([_ending(await _start(a, "stuck"), "failed", stuck=True)])
        await a.commit([_ending(await _start(a, "earlier turn", "s"), "completed")])
        await _start(a, "running turn", "s")
        assert await b.prune("other", 50) == 0
        assert await b.prune("t", 50) == 1
        assert (await a.find("t", "old"), await a.records(old.key)) == (None, [])

    async def test_a_job_is_pruned_only_as_a_whole_and_at_its_end(self, stores: Pair) -> None:
        a, b = stores
        for job, total, times in ("old", 2, (1, 2)), ("recent", 2, (3, 100)), ("stopped", None, (4, 5, 6)):
            await a.open_job(stored := StoredJob("t", job, "first", "a"), 1)
            if total:
                await a.finish_submission(stored, 1, total, "ended")
            for ended_at in times:
                (row,) = await a.create("a", [replace(_new(f"{job}:{ended_at}"), job=job)])
                assert isinstance(row, RunRow)
                await a.commit([_ending(row, "completed", at=ended_at)])
        assert [await b.prune("t", 50, job) for job in (None, "recent", "stopped")] == [2, 0, 3]
        assert await a.jobs(RunFilter("t")) == ["recent"]

    async def test_rivals_together_keep_to_a_jobs_concurrency(self, stores: Pair) -> None:
        a, b = stores
        job = StoredJob("t", "j", "first", WORKERS, _new("").root, concurrency=3)
        samples = NewSamples([(SampleInfo(str(n), n, 0, {}), _new(f"j:{n}")) for n in range(1, 5)])
        await a.open_job(job, 1)
        assert [await a.add_samples(job, samples) for _ in range(2)] == [True, True]
        one, other = (Claimant(name, submissions=["first"]) for name in "ab")
        await asyncio.gather(a.renew("a"), b.renew("b"))
        rows = [row for name in samples.new if (row := await a.find("t", name[1].run_id))]
        marks = [(each.run, each.number, each.status) for each in await b.sample_marks("t", "j")]
        assert marks == [(row.key, number, "queued") for number, row in enumerate(rows, 1)]
        assert [each.row for each in await b.samples_among([rows[2].key, rows[0].key])] == [rows[0], rows[2]]
        assert [row for lane in await b.job_lanes(other, 10) for row, _ in lane.ready] == rows[:3]
        taken = await asyncio.gather(a.take_rows(one, rows[:2]), b.take_rows(other, rows[2:]))
        assert sorted(map(len, taken)) == [0, 2]
        await b.open_job(replace(job, submission="second"), 2)
        assert not await a.add_samples(job, samples)
        assert (await a.job_activity("t", "j")).counts == {"running": 2}

    async def test_rivals_cannot_both_spend_the_rest_of_a_budget(self, stores: Pair) -> None:
        a, b = stores
        for job in map(str, range(_RACES)):
            spending = (each.spend("t", job, name, Charge(2), True, Charge(1)) for each, name in ((a, "a"), (b, "b")))
            assert sorted(await asyncio.gather(*spending)) == [False, True]
            assert await a.budget_use("t", job, "c") == BudgetUse(None, Charge(), Charge(2), True)

    async def test_a_session_that_goes_on_while_it_is_pruned_is_whole_or_new(self, stores: Pair) -> None:
        a, b = stores
        for session in map(str, range(_RACES)):
            for turn in range(3):
                await a.commit([_ending(await _start(a, f"{session}-{turn}", session), "completed")])
            _, pruned = await asyncio.gather(_start(a, f"{session}-new", session), b.prune("t", 50))
            assert (pruned, len((await a.past("t", session)).turns)) in ((0, 4), (3, 1))

    async def test_a_session_belongs_to_the_first_root_that_uses_it(self, stores: Pair) -> None:
        a, b = stores
        for session in map(str, range(_RACES)):
            new = [replace(_new(f"{session}-{root}", session), root=root, queue=True) for root in "ab"]
            (first,), (second, other) = await asyncio.gather(
                a.create("a", new[:1]), b.create("b", [new[1], _new(session)])
            )
            assert {type(first), type(second)} == {RunRow, Conflict} and isinstance(other, RunRow)
        together = [replace(_new(root, "s"), root=root, queue=True) for root in "ab"]
        elsewhere = replace(together[1], tenant="other")
        assert [type(row) for row in await a.create("a", [*together, elsewhere])] == [RunRow, Conflict, RunRow]

    async def test_writes_of_any_size_are_whole(self, stores: Pair) -> None:
        a, b = stores
        for size in 7, 8, 33, 1022, 1024, 5000:
            records = [_record(seq) for seq in range(2, 2 * size + 2)]
            (row,) = await a.create("a", [replace(_new(str(size)), inherited=records[:size])])
            assert isinstance(row, RunRow)
            assert await a.commit([Write(row.key, row.epoch + 1, [_record(size + 2, value="stale")] * size)]) == [
                "stale"
            ]
            assert await a.commit([Write(row.key, row.epoch, records[size:])]) == ["written"]
            assert await b.records(row.key, after=1) == records

    async def test_a_cancelled_write_is_whole_or_absent_and_disturbs_no_other(self, stores: Pair) -> None:
        a, b = stores
        for turns in range(3 * _RACES):
            records = [_record(seq) for seq in range(2, 2000 if turns % 3 else 5)]
            cut = asyncio.create_task(a.create("a", [replace(_new(f"cut{turns}"), inherited=records)]))
            for _ in range(turns**2):
                await asyncio.sleep(0)
            cut.cancel()
            assert (await _start(a, f"next{turns}")).run_id == f"next{turns}"
            await asyncio.wait([cut])
            if row := await b.find("t", f"cut{turns}"):
                assert await b.records(row.key, after=1) == records

    async def test_a_run_that_is_resumed_is_not_pruned(self, stores: Pair) -> None:
        a, b = stores
        for number in range(_RACES):
            row = await _start(a, f"r{number}")
            await a.commit([_ending(row, "failed")])
            claimed, pruned = await asyncio.gather(a.claim(row.key, "a", ["failed"]), b.prune("t", 50))
            assert (pruned, len(await a.records(row.key))) == ((0, 2) if claimed else (1, 0))

    async def test_a_run_that_is_being_pruned_is_read_whole_or_not_at_all(self, stores: Pair) -> None:
        a, b = stores

        async def read_until_gone(new: NewRun) -> None:
            while stored := await b.stored("t", [new.run_id]):
                assert stored[new.run_id].created == new.created

        for number in range(_RACES):
            new = _new(f"r{number}", value="long" * 500)
            (row,) = await a.create("a", [new])
            assert isinstance(row, RunRow) and await a.commit([_ending(row, "completed")]) == ["written"]
            await asyncio.gather(a.prune("t", 50), *(read_until_gone(new) for _ in range(4)))

    async def test_a_note_changes_only_from_its_latest_revision_and_for_a_runs_owner(self, stores: Pair) -> None:
        a, b = stores
        rows = [await _start(a, name) for name in "xy"]
        for revision in range(_RACES):
            writes = [NoteWrite("s", revision, "n", row.run_id, 100 + revision) for row in rows]
            won = await asyncio.gather(a.write_note(rows[0], writes[0]), b.write_note(rows[1], writes[1]))
            assert [bool((await a.scope(row.key, 100 + revision))[0]) for row in rows] == list(won)
            assert sum(won) == 1 and (await b.memory("t", "s")).notes == {"n": "x" if won[0] else "y"}
        await a.release("a")
        assert not await a.write_note(rows[0], NoteWrite("s", _RACES, "n", "late", 200))
        assert (await b.memory("t", "s")).revision == _RACES

    async def test_a_closed_store_says_so(self, stores: Pair) -> None:
        await stores[0].close()
        assert await _error(stores[0].renew("a")) is StoreError


def _record(seq: int, body: Body | None = None, value: Any = None) -> Record:
    body = body or Done(value)
    return Record(0, 0, "root", "step", body.phase, pack(to_data(body)), seq=seq, at=1.0)


def _signal(number: int) -> Signal:
    return Signal(str(number), "n", pack_entry(Answered(number)))


def _new(run_id: str, session: str | None = None, value: Any = None, tenant: str = "t") -> NewRun:
    return NewRun(tenant, run_id, "root", _record(1, value=value), session)


async def _start(
    store: Store, run_id: str, session: str | None = None, *, owner: str | None = "a", queue: bool = False
) -> RunRow:
    new = _new(run_id, session)
    new.queue = queue
    (row,) = await store.create(owner, [new])
    assert isinstance(row, RunRow)
    return row


async def _ask(store: Store, interrupts: Sequence[str]) -> RunRow:
    row = await _start(store, "r")
    records = [_record(seq, Asked(each, "approval", id=each)) for seq, each in enumerate(interrupts, 2)]
    await store.commit([Write(row.key, row.epoch, records)])
    return row


def _ending(row: RunRow, status: RunStatus, *, inbox_count: int = 0, at: float = 1, stuck: bool = False) -> Write:
    ending = Record(0, 0, "root", "run", "ended", Ended("completed"), seq=2, at=at)
    return Write(row.key, row.epoch, settlement=Settlement(status, ending, {}, inbox_count, stuck=stuck))


async def _error(work: Awaitable[object]) -> type[Exception] | None:
    try:
        await work
    except (Conflict, InvalidAnswer, StoreError) as error:
        return type(error)
    return None

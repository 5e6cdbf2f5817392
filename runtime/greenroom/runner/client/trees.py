"""Reading a run together with the runs below it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from greenroom.core.addresses import child_id
from greenroom.core.journal.inbox import InterruptRecord
from greenroom.core.journal.records import Ended
from greenroom.schema.interrupts import Interrupt
from greenroom.schema.usage import Usage, add_counts
from greenroom.stores.entities import UNFINISHED, RunRow
from greenroom.stores.protocol import Store
from greenroom.stores.queries import created_of


@dataclass(frozen=True, slots=True)
class Awaited:
    """What the step at `address` waits for: the message `name`, the Unix time `until`, or one of `children` to end."""

    address: str
    name: str | None
    until: float | None
    children: tuple[str, ...]
    # What the message's value must fit.
    schema: dict[str, Any]


async def waits_of(store: Store, row: RunRow) -> list[Awaited]:
    raised = (await store.inbox(row.key, "untaken")).interrupts if row.status in UNFINISHED else []
    waits = []
    for each in raised:
        if each.is_open and (wait := each.asked.wait):
            children = tuple(child_id(row.run_id, tag) for tag in wait.children or ())
            waits.append(Awaited(each.record.address, wait.signal, wait.until, children, each.asked.schema))
    return waits


async def interrupts_below(
    store: Store, row: RunRow, wanted: Callable[[str, InterruptRecord], bool] = lambda run_id, raised: True
) -> list[Interrupt]:
    """What a run's descendants ask, as its own: each is at an address under that of the step that spawned it."""
    found: list[Interrupt] = []
    for child in await store.children(row.key) if row.has_children else ():
        if child.status in UNFINISHED:
            own = (
                each.interrupt(child.run_id)
                for each in (await store.inbox(child.key, "untaken")).interrupts
                if each.needs_person and wanted(child.run_id, each)
            )
            if asked := [*own, *await interrupts_below(store, child, wanted)]:
                found += await as_parents(store, row, child, asked)
    return found


async def as_parents(store: Store, parent: RunRow, child: RunRow, asked: Sequence[Interrupt]) -> list[Interrupt]:
    """A child's interrupts, as its parent shows them."""
    origin = (await created_of(store, child)).origin
    assert origin is not None
    return [
        replace(each, run_id=parent.run_id, address="/".join([origin.address, *each.address.split("/")[1:]]))
        for each in asked
    ]


async def askers(store: Store, row: RunRow, wanted: set[str]) -> list[tuple[RunRow, list[InterruptRecord]]]:
    """The runs below that raised any of these interrupts, each with all of its own. Those that still ask come first."""
    found, wanted = [], set(wanted)
    below = await store.descendants(row.key) if row.has_children else []
    for child in sorted(below, key=lambda each: each.status not in UNFINISHED):
        if not wanted:
            break
        raised = (await store.inbox(child.key)).interrupts
        if own := wanted.intersection(each.id for each in raised):
            found.append((child, raised))
            wanted -= own
    return found


async def usage_so_far(store: Store, row: RunRow) -> Usage:
    """For a parent at work, whose row holds its children's usage only as of its last ending."""
    return Usage.of(await _counts(store, row))


async def _counts(store: Store, row: RunRow) -> Sequence[int]:
    parts: list[Sequence[int]] = [*row.usage.values()]
    if row.status != "running":
        return add_counts(*parts)
    for record in await store.records(row.key, max(row.cursor - 1, 0)):
        if record.seq == row.cursor:
            parts += ([-n for n in each] for each in (record.read(Ended).children_usage or {}).values())
        elif record.usage:
            parts.append(record.usage.counts)
    children = await store.children(row.key) if row.has_children else ()
    return add_counts(*parts, *[await _counts(store, each) for each in children])

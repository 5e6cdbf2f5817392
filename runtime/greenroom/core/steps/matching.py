"""Matching the calls of a function that has restarted with the records of its earlier entries."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote

from greenroom.core.addresses import segment
from greenroom.core.journal.inbox import Confirmed, InterruptRecord
from greenroom.core.journal.records import Asked, CallId, Done, Record, Started


@dataclass(slots=True)
class RecordedCall:
    """A call of an earlier entry. If it has a `doubt`, it was put to a person and has not been made."""

    address: str
    call: CallId
    seq: int
    doubt: InterruptRecord | None = None
    done: Record | None = None

    def shown(self) -> dict[str, Any]:
        result = {"result": self.done.read(Done).value} if self.done else {}
        return {"name": self.call.name, "input": self.call.shown, **result}

    def stands_for(self, call: CallId) -> bool:
        """Whether the question about this call is about that one too.

        An argument such as a timestamp changes again at the restart that the answer causes. So the answer holds for a
        call that differs only in the arguments that were shown as changed. A result holds only if it is the recorded
        one, by which a person says that this is the same work.
        """
        assert self.doubt is not None
        info, answer = self.doubt.asked.info, self.doubt.answer
        return any(
            changed_between(self.call.shown, call.shown) <= changed_between(self.call.shown, rival["input"])
            and (not isinstance(answer, Confirmed) or rival.get("result", answer.value) == answer.value)
            for rival in info["recorded"]
        )


class CallMatcher:
    """Gives each call the address of its record: that of the same name and input, and the same count among those.

    A call with no record gets the next free number under its name.
    """

    def __init__(
        self, records: Sequence[Record] = (), interrupts: Mapping[str, InterruptRecord] = MappingProxyType({})
    ) -> None:
        self._lock = threading.Lock()
        self._numbers: Counter[str] = Counter()
        self._taken = {record.address for record in records}
        # Every address that this entry has given out, in order.
        self.made: list[str] = []
        # The callers that are known to have no recorded change to the workspace left to make again.
        self.caught_up: set[str] = set()
        # Whether the function has read its saved state, and the number of the latest question that it has come past.
        self.may_skip, self.past_question = False, 0
        self._unclaimed: dict[str, RecordedCall] = {}
        self._groups: dict[tuple[object, ...], dict[str, RecordedCall]] = defaultdict(dict)
        for record in records:
            self._read(record, interrupts)
        for recorded in self._unclaimed.values():
            for group in _groups_of(recorded):
                self._groups[group][recorded.address] = recorded

    def _read(self, record: Record, interrupts: Mapping[str, InterruptRecord]) -> None:
        body = record.body if record.phase in ("started", "interrupt") else None
        if isinstance(body, Started | Asked) and body.call:
            doubt = interrupts.get(body.id) if isinstance(body, Asked) else None
            if doubt or isinstance(body, Started):
                self._unclaimed[record.address] = RecordedCall(record.address, body.call, record.seq, doubt)
        elif record.phase in ("done", "failed") and (recorded := self._unclaimed.get(record.address)):
            # Its groups follow from whether it has been made.
            recorded.doubt, recorded.done = None, record if record.phase == "done" else None

    def count(self, parent: str, label: str) -> str:
        """The next segment for something that has no input to be known by, or has it in its label."""
        with self._lock:
            self._numbers[label] += 1
            self.made.append(f"{parent}/{(name := segment(label, self._numbers[label]))}")
            return name

    def claim(self, parent: str, call: CallId, label: str) -> str:
        """The call's last segment."""
        with self._lock:
            if self._unclaimed and (recorded := self._match(parent, call)):
                address = recorded.address
                self._remove(address)
            else:
                self._numbers[label] += 1
                while (address := f"{parent}/{segment(label, self._numbers[label])}") in self._taken:
                    self._numbers[label] += 1
            self.made.append(address)
            return address.rpartition("/")[2]

    def skip(self, addresses: Iterable[str]) -> None:
        """Count as made the calls of a part of the function that will not run again."""
        for address in addresses:
            self._remove(address)
            label, _, number = address.rpartition("/")[2].rpartition("#")
            self._numbers[unquote(label)] = max(self._numbers[unquote(label)], int(number))
            self.made.append(address)

    def rivals(self, parent: str, call: CallId) -> list[RecordedCall]:
        """The unclaimed records that a new call may repeat: those of its name, or of the same work under another."""
        with self._lock:
            found = {
                address: each
                for address, each in self._groups.get((parent, call.name), {}).items()
                if not (call.keyed and each.call.keyed and each.call.digest != call.digest)
            }
            if call.work and not self.may_skip:
                found |= self._groups.get((parent, call.work), {})
            return list(found.values())

    def _match(self, parent: str, call: CallId) -> RecordedCall | None:
        for digest in call.digest, None:
            for each in self._groups.get((parent, call.name, digest), {}).values():
                # A function that skips ahead loses count, so only the order of events says which round a call is of.
                if not (self.may_skip and each.seq < self.past_question and not each.call.keyed):
                    return each
        doubted = self._groups.get((parent, call.name, "doubted"), {}).values()
        return next((each for each in doubted if not call.keyed and each.stands_for(call)), None)

    def _remove(self, address: str) -> None:
        if recorded := self._unclaimed.pop(address, None):
            for group in _groups_of(recorded):
                del self._groups[group][address]


def changed_between(one: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> set[str]:
    """The names of the arguments that differ."""
    one, other = one or {}, other or {}
    return {name for name in {*one, *other} if repr(one.get(name)) != repr(other.get(name))}


def _groups_of(recorded: RecordedCall) -> list[tuple[object, ...]]:
    parent, call = recorded.address.rpartition("/")[0], recorded.call
    exact = parent, call.name, call.digest
    return (
        [exact, (parent, call.name, "doubted")] if recorded.doubt else [exact, (parent, call.name), (parent, call.work)]
    )

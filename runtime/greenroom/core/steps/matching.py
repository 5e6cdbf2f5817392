"""How a function that has restarted finds the records of its calls."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote

from greenroom.core.addresses import segment
from greenroom.core.journal.inbox import Confirmed, InterruptRecord
from greenroom.core.journal.records import Asked, CallId, Done, Failed, Record, Started


@dataclass(slots=True)
class RecordedCall:
    """A call of an earlier entry, and the `doubt` about it if it was put to a person.

    `began` and `failed` are places among its scope's records.
    """

    address: str
    call: CallId
    seq: int
    began: int
    doubt: InterruptRecord | None = None
    made: bool = False
    done: Record | None = None
    failed: int | None = None
    # Whether it raised by itself, so that trying its work again repeats nothing.
    left_nothing: bool = False

    def shown(self) -> dict[str, Any]:
        result = {"result": self.done.read(Done).value} if self.done else {}
        return {"name": self.call.name, "input": self.call.input, **result}

    def is_like(self, call: CallId) -> bool:
        """Whether that call differs from the recorded ones in just the arguments in which this doubted one did."""
        rivals = [each["input"] for each in self.doubt.asked.info.get("recorded", ())] if self.doubt else []
        own = self.call.input
        return bool(rivals) and all(changed(call.input, each) == changed(own, each) for each in rivals)

    @property
    def is_same_work(self) -> bool:
        """Whether a person has confirmed that its changing arguments do not matter, by giving the recorded result."""
        if not (self.doubt and self.doubt.asked.info.get("again") and isinstance(self.doubt.answer, Confirmed)):
            return False
        result = self.doubt.answer.value
        return any(each.get("result", result) == result for each in self.doubt.asked.info["recorded"])

    def stands_for(self, call: CallId) -> bool:
        """Whether its ruling holds for that call too, as a timestamp changes again when the answer comes."""
        is_open = self.doubt is not None and not self.made and not isinstance(self.doubt.answer, Confirmed)
        return not call.keyed and self.is_like(call) and (is_open or self.is_same_work)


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
        # The question whose state the function has read, and the number of the latest one that it has come past.
        self.saved: InterruptRecord | None = None
        self.past_question = 0
        # A call from before that question which got its record. If the question is skipped, it was another round's.
        self.assumed: RecordedCall | None = None
        self._events = [record for record in records if record.phase == "event"]
        self._recorded: dict[str, RecordedCall] = {}
        # The recorded calls that this entry has not made again, in each group by which they are looked up.
        self._groups: dict[tuple[object, ...], dict[str, RecordedCall]] = defaultdict(dict)
        for position, record in enumerate(records):
            self._read(position, record, interrupts)
        for recorded in self._recorded.values():
            for group in _groups_of(recorded):
                self._groups[group][recorded.address] = recorded

    def _read(self, position: int, record: Record, interrupts: Mapping[str, InterruptRecord]) -> None:
        body = record.body if record.phase in ("started", "interrupt", "failed") else None
        if isinstance(body, Started | Asked) and body.call and record.address not in self._recorded:
            doubt = interrupts.get(body.id) if isinstance(body, Asked) else None
            self._recorded[record.address] = RecordedCall(record.address, body.call, record.seq, position, doubt)
        if (recorded := self._recorded.get(record.address)) and record.phase != "interrupt":
            recorded.made, recorded.done = True, record if record.phase == "done" else None
            recorded.call = body.call if isinstance(body, Started) and body.call else recorded.call
            recorded.failed = position if isinstance(body, Failed) else None
            recorded.left_nothing = isinstance(body, Failed) and record.kind == "step" and not body.left_something

    def went_on_from(self, address: str) -> bool:
        """Whether the call there failed, and one that began afterwards succeeded."""
        failed = self._recorded[address].failed if address in self._recorded else None
        return failed is not None and any(each.done and each.began > failed for each in self._recorded.values())

    def passed(self, question: InterruptRecord) -> None:
        """Note that the function has come past a question. If it skips ahead, so does the count of its events."""
        self.past_question = question.record.seq
        if self.saved and self.past_question >= self.saved.record.seq:
            self.assumed, earlier = None, sum(each.seq < self.past_question for each in self._events)
            self._numbers["event"] = max(self._numbers["event"], earlier)

    def count(self, parent: str, label: str) -> str:
        """The next segment for something that has no input to be known by, or has it in its label."""
        with self._lock:
            self._numbers[label] += 1
            self.made.append(f"{parent}/{(name := segment(label, self._numbers[label]))}")
            return name

    def claim(self, parent: str, call: CallId, label: str) -> str:
        """The call's last segment."""
        with self._lock:
            if self._recorded and (recorded := self._match(parent, call)):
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

    def skip_to(self, label: str, name: str) -> None:
        """Make `name` the next segment that `count` gives, if it has this label and lies ahead."""
        if name.rpartition("#")[0] == segment(label):
            self._numbers[label] = max(self._numbers[label], int(name.rpartition("#")[2]) - 1)

    def rivals(self, parent: str, call: CallId) -> list[RecordedCall]:
        """The unclaimed records that a new call may repeat: those of its name, or of the same work under another."""
        with self._lock:
            found = {
                each.address: each
                for each in self._unclaimed(parent, call.name)
                if each.call.digest == call.digest
                or not ((call.keyed and each.call.keyed) or self._is_skipped(each) or each.left_nothing)
            }
            if call.work and not self.saved:
                found |= {each.address: each for each in self._unclaimed(parent, call.work)}
            return list(found.values())

    def was_confirmed(self, parent: str, call: CallId) -> bool:
        """Whether a person has given a result for a call like this one, which has changed again since."""
        doubted = self._unclaimed(parent, call.name, "doubted")
        return any(each.doubt and isinstance(each.doubt.answer, Confirmed) and each.is_like(call) for each in doubted)

    def _unclaimed(self, *group: object) -> Iterable[RecordedCall]:
        return self._groups.get(group, {}).values()

    def _is_skipped(self, recorded: RecordedCall) -> bool:
        """A function that skips ahead loses count, so only the order of events says which round a call is of."""
        return self.saved is not None and recorded.seq < self.past_question and not recorded.call.keyed

    def _match(self, parent: str, call: CallId) -> RecordedCall | None:
        for wanted in call.digest, None:
            for each in self._unclaimed(parent, call.name, wanted):
                if not self._is_skipped(each):
                    if self.saved and each.seq < self.saved.record.seq and each.call.work and not each.call.keyed:
                        self.assumed = each
                    return each
        found = next((each for each in self._unclaimed(parent, call.name, "doubted") if each.stands_for(call)), None)
        if found and found.doubt and found.is_same_work:
            # The call takes the place of the one that it repeats.
            shown = [each["input"] for each in found.doubt.asked.info["recorded"] if each["name"] == call.name]
            same = [each for each in self._unclaimed(parent, call.name) if each.call.input in shown]
            self._remove(same[0].address if len(same) == 1 else "")
        return found

    def _remove(self, address: str) -> None:
        if recorded := self._recorded.get(address):
            for group in _groups_of(recorded):
                self._groups[group].pop(address, None)


def changed(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that differ."""
    return sorted(name for name in {*one, *other} if repr(one.get(name)) != repr(other.get(name)))


def _groups_of(recorded: RecordedCall) -> list[tuple[object, ...]]:
    parent, call = recorded.address.rpartition("/")[0], recorded.call
    made: list[tuple[object, ...]] = [(parent, call.name), (parent, call.work)] if recorded.made else []
    return [(parent, call.name, call.digest), *made, *([(parent, call.name, "doubted")] if recorded.doubt else [])]

"""Waiting for a time or a message. A wait is an interrupt that nobody is shown, and that the run's owner answers."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from math import isfinite
from typing import Any, Protocol, TypeVar

from greenroom.core import clock
from greenroom.core.codec import MESSAGE, PLAIN, Codec, given_data, pack
from greenroom.core.frame import Frame
from greenroom.core.journal.inbox import STEERING, Answer, Answered, InterruptRecord, Signal, pack_entry, unpack_answer
from greenroom.core.journal.records import Asked, Snapshot, Wait
from greenroom.core.options import require_name
from greenroom.core.signals import Paused
from greenroom.core.steps.interrupts import ask, asked, load_answer
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import DefinitionError, Expired, Failure, InvalidInput, UnstorableValue
from greenroom.schema.messages import Message

T = TypeVar("T")
# Seconds or a span from now, or a moment.
When = float | timedelta | datetime
MAX_MESSAGE_BYTES = 256 << 10
# A function that is put away folds its ended waits once it has this many new ones. Long answers are not copied.
FOLD_AFTER, _LONGEST_FOLDED = 16, 500


class WaitService(Protocol):
    """A run's mailbox and its waits, which its coordinator keeps."""

    async def hold(self, interrupt: str, wait: Wait) -> None:
        """Keep a function in memory for its wait. Afterwards it has the answer, or else must pause."""

    async def has_unread(self, name: str) -> bool:
        """If this finds no message of the name, the run does not complete with one unread."""

    async def fold(self, snapshot: Snapshot, interrupts: Sequence[str]) -> None:
        """Store a snapshot with the answers of these ended waits, whose own records no replay then needs."""


class SignalService(Protocol):
    """The way to the mailboxes of the tenant's other runs."""

    async def send(self, run_id: str, signal: Signal) -> Failure | None: ...


def time_of(when: When) -> float:
    """As Unix time. One that has passed is due at once."""
    if isinstance(when, datetime) and when.tzinfo:
        return when.timestamp()
    seconds = when.total_seconds() if isinstance(when, timedelta) else when
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not isfinite(seconds):
        raise InvalidInput("A time to wait is a number of seconds, a timedelta, or a datetime with a time zone.")
    return clock.now() + seconds


def new_signal(name: str, value: Any, id: str, redactor: Redactor) -> Signal:
    """A message as it is to be stored, or InvalidInput."""
    require_name("A message's name", name)
    require_name("A message's id", id)
    try:
        answer = pack_entry(Answered(redactor.data(given_data(value))))
    except (UnstorableValue, TypeError, ValueError) as error:
        raise InvalidInput(f"The message {name!r} cannot be stored: {error}") from None
    if len(answer) > MAX_MESSAGE_BYTES:
        raise InvalidInput(f"The message {name!r} is over {MAX_MESSAGE_BYTES >> 10} KiB. Send where to find the data.")
    return Signal(id, name, answer)


def new_steering(message: str | Message, id: str, redactor: Redactor) -> Signal:
    """The signal that adds a user message to a root agent's conversation, or InvalidInput."""
    message = Message.user(message) if isinstance(message, str) else message
    if not isinstance(message, Message) or message.role != "user":
        raise InvalidInput("Steer with text or a user Message.")
    return Signal(id, STEERING, pack_entry(Answered(MESSAGE.dump(redactor.message(message)))))


async def sleep(frame: Frame, until: float, key: object) -> None:
    await _wait(frame, Wait(until), None, key)


async def receive(frame: Frame, name: str, codec: Codec[T], until: float | None, key: object) -> T:
    if (received := await _wait(frame, Wait(until, name), codec, key)) is None:
        raise Expired(f"No message {name!r} came in time.")
    return received[0]


async def receive_unread(frame: Frame, name: str) -> list[Any]:
    """The messages of this name that have come so far, as data."""
    received = []
    with suppress(Expired):
        while True:
            received.append(await receive(frame, name, PLAIN, 0, None))
    return received


async def _wait(frame: Frame, wait: Wait, codec: Codec[T] | None, key: object) -> tuple[T] | None:
    """The message that ends the wait, or None if its time does."""
    name, passed, draft = _name(frame, wait, key), frame.scope.waits, frame.scope.outcome
    id, draft.waited = frame.env.run.interrupt_id(frame.address, name), True
    if (answer := passed.answers.get(id)) is not None:
        draft.cannot_restart = False
        return _message(frame, codec, unpack_answer(answer), same_schema=False)
    raised, message = await _hold(frame, wait, codec, name)
    # A wait that set a message aside has several interrupts, and keeps them.
    if raised.id == id and raised.packed_answer and len(raised.packed_answer) <= _LONGEST_FOLDED:
        passed.answers[id] = raised.packed_answer
        passed.unfolded.append(id)
    return message


async def _hold(frame: Frame, wait: Wait, codec: Codec[T] | None, name: str) -> tuple[InterruptRecord, tuple[T] | None]:
    """Like `ask`, but the function stays in memory if the answer comes soon."""
    journal, schema = frame.env.journal, codec.schema if codec else {}
    if first := asked(frame, name):
        # A message that is set aside does not put off the timeout.
        wait = Wait(first.asked.expires_at, wait.signal)
    question = Asked(name, "question", None, schema, expires_at=wait.until, wait=wait)

    def accept(answer: Answer, raised: InterruptRecord) -> tuple[InterruptRecord, tuple[T] | None]:
        return raised, _message(frame, codec, answer, same_schema=raised.asked.schema == schema)

    while True:
        try:
            return ask(frame, question, accept)
        except Paused as paused:
            pause, (waiting,) = paused.with_traceback(None), paused.composite.interrupts
        try:
            await journal.request(WaitService.hold, waiting.id, wait)
            if journal.interrupts[waiting.id].is_open:
                await _fold(frame)
        except asyncio.CancelledError:
            # The wait is on record and will take a message, so the function cannot walk away from it.
            frame.scope.tracker.pauses.append(pause)
            raise
        if journal.interrupts[waiting.id].is_open:
            raise pause
        await journal.keep_pace()


def _message(frame: Frame, codec: Codec[T] | None, answer: Answer, *, same_schema: bool) -> tuple[T] | None:
    if codec and isinstance(answer, Answered):
        return (load_answer(frame, codec, answer.value, same_schema=same_schema),)
    return None


async def _fold(frame: Frame) -> None:
    """Put the answers so far in one snapshot, which a restart reads much faster than it does their records."""
    # A restart finds the snapshot through the record of the open wait, which it is sure to read only outside rounds.
    if len((passed := frame.scope.waits).unfolded) >= FOLD_AFTER and not frame.round:
        interrupts, passed.unfolded = passed.unfolded, []
        snapshot = Snapshot(passed.scope, 0, pack(passed.answers, limit=None))
        await frame.env.journal.request(WaitService.fold, snapshot, interrupts)


def _name(frame: Frame, wait: Wait, key: object) -> str:
    """A wait is known by its count, and not by its time, which a restart may work out differently."""
    calls = frame.scope.calls
    if calls.saved and key is None:
        raise DefinitionError("A function that skips ahead with ctx.saved must give each sleep and receive a key=.")
    if not isinstance(key, str | int | None):
        raise DefinitionError("The key of a sleep or a receive is text or a whole number.")
    return f"{calls.count(frame.address, f'wait:{(wait.signal, key)!r}')}/0"

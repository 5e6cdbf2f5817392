"""A run's records as events for its readers."""

import time
from collections.abc import Generator, Iterator

from greenroom.core.addresses import child_id
from greenroom.core.codec import MESSAGE, TOOL_RESULT
from greenroom.core.journal import records
from greenroom.core.journal.inbox import InterruptRecord
from greenroom.core.journal.protocol import Channel
from greenroom.core.journal.records import Done, Record, Stopped
from greenroom.runner.wire import Delta
from greenroom.schema import events
from greenroom.schema.events import Event
from greenroom.schema.messages import Message, Reasoning, Text

_DELTAS: dict[Channel, type[events.TextDelta | events.ReasoningDelta]] = {
    "reasoning": events.ReasoningDelta,
    "text": events.TextDelta,
}


class _LiveReply:
    """How much of one reply a reader has been given."""

    def __init__(self, agent: str, since: int) -> None:
        self.agent, self.since = agent, since
        self.given: dict[Channel, int] = dict.fromkeys(_DELTAS, 0)


class EventReader:
    """One reader's place in a run, which turns records into events.

    Whichever deltas get through, its text events add up to exactly each reply's text.
    """

    def __init__(self, run_id: str, cursor: int) -> None:
        self._run_id, self.cursor = run_id, cursor
        self._replies: dict[str, _LiveReply] = {}

    def hear(self, delta: Delta) -> Iterator[Event]:
        reply = self._replies.get(delta.address)
        if reply is None and delta.cursor == self.cursor and delta.offset == 0:
            reply = yield from self._rejoin(delta.address, delta.agent, time.time())
        if reply and delta.cursor >= reply.since and delta.offset <= reply.given[delta.channel]:
            yield from self._give(reply, delta.address, delta.channel, delta.text, delta.offset, time.time())

    def read(self, record: Record) -> Iterator[Event]:
        if record.phase == "file":
            self.cursor = record.seq
            return
        body = record.body
        message = MESSAGE.load(body.value) if record.kind == "model" and isinstance(body, Done) else None
        # Text comes under the cursor before its record, so that rejoining there loses neither.
        if record.phase in records.OUTCOMES:
            yield from self._rest_of_reply(record, body, message)
        self.cursor = record.seq
        place, kind = (record.address, record.seq, record.at), record.kind
        match body:
            case _ if message:
                yield events.Replied(*place, _speaker(record, body), message)
            case records.Asked(wait=wait) if wait and wait.is_instant:
                pass
            case records.Asked(wait=wait, info=info) if wait:
                children = tuple(child_id(self._run_id, tag) for tag in wait.children or ())
                yield events.Waiting(*place, wait.signal, wait.until, info and info["refused"], children)
            case records.Emitted(child=child) if child:
                yield events.ChildChanged(*place, child_id(self._run_id, child.tag), child.name, child.status)
            case records.Ended(status="waiting"):
                pass
            case records.Asked():
                yield events.Interrupted(*place, InterruptRecord(body.id, record).interrupt(self._run_id))
            case records.Emitted(value):
                yield events.Custom(*place, value)
            case records.Ended(status=status, error=error):
                yield events.Ended(*place, status, error)
            case _ if kind == "decision":
                pass
            case records.Started(tool=tool) if tool:
                yield events.ToolCalled(*place, tool.call_id, tool.name, tool.arguments, record.attempt)
            case Done(value, error) if kind == "tool":
                yield events.ToolReturned(*place, TOOL_RESULT.load(value), error)
            case records.Retracted(speaker):
                self._replies[record.address] = _LiveReply(speaker, record.seq)
                yield events.Retracted(*place)
            case records.Started(speaker=speaker):
                if speaker is not None:
                    self._replies[record.address] = _LiveReply(speaker, record.seq)
                    if record.attempt > 1:
                        yield events.Retracted(record.address, record.seq - 1, record.at)
                yield events.Started(*place, kind, record.attempt)
            case _ if record.phase in ("done", "paused", "failed", "stopped"):
                yield events.Finished(*place, kind, record.phase, records.error_in(body))

    def _rest_of_reply(self, record: Record, body: records.Body, message: Message | None) -> Iterator[Event]:
        has_speaker = isinstance(body, Done | Stopped) and body.speaker is not None
        if not (record.kind == "model" or has_speaker or record.address in self._replies):
            return
        said: dict[Channel, str] = {"reasoning": "", "text": body.partial if isinstance(body, Stopped) else ""}
        if message:
            for block in message.content:
                if isinstance(block, Text | Reasoning):
                    said[block.type] += block.text
        elif isinstance(body, Done):
            said["text"] = body.value
        reply = self._replies.get(record.address)
        if reply is None:
            reply = yield from self._rejoin(record.address, _speaker(record, body), record.at)
        for channel, text in said.items():
            yield from self._give(reply, record.address, channel, text, 0, record.at)
        del self._replies[record.address]

    def _rejoin(self, address: str, agent: str, at: float) -> Generator[Event, None, _LiveReply]:
        """This reply began before the reader's cursor, so the reader may hold part of it already."""
        reply = self._replies[address] = _LiveReply(agent, self.cursor)
        yield events.Retracted(address, self.cursor, at)
        return reply

    def _give(
        self, reply: _LiveReply, address: str, channel: Channel, text: str, offset: int, at: float
    ) -> Iterator[Event]:
        if new := text[reply.given[channel] - offset :]:
            reply.given[channel] += len(new)
            yield _DELTAS[channel](address, self.cursor, at, reply.agent, new)


def _speaker(record: Record, body: records.Body) -> str:
    return (body.speaker if isinstance(body, Done | Stopped) else None) or (record.usage.agent if record.usage else "")

"""One run's events, retold as AG-UI events."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from posixpath import dirname
from typing import Any

from ag_ui import core as ag

from greenroom.core.addresses import is_within, name_of
from greenroom.core.codec import json_text, plain_data
from greenroom.runner.client.run import Result
from greenroom.schema import events
from greenroom.server.agui_interrupts import shown

Told = Iterator[ag.BaseEvent]


@dataclass(slots=True)
class _Subagent:
    name: str
    announced: bool = False
    ended: bool = False


class Retelling:
    """Ids come from addresses: they are the same on every request, and unlike a model's call ids, never collide.

    AG-UI can take text back only by replacing all messages, so this keeps the messages that the client should hold.
    """

    def __init__(self, run_id: str, held: Sequence[ag.Message]) -> None:
        self._run_id = run_id
        self._messages: dict[str, ag.Message] = {}
        for message in held:
            if not message.id.startswith(self._id("")):
                self._messages[message.id] = message
            elif isinstance(message, ag.ReasoningMessage):
                # A client keeps reasoning that a snapshot leaves out.
                self._messages[message.id] = message.model_copy(update={"content": ""})
        self.client_is_ahead = any(message.id.startswith(self._id("")) for message in held)
        self._open: dict[str, ag.AssistantMessage | ag.ReasoningMessage] = {}
        self._subagents: dict[str, _Subagent] = {}
        self._calls: dict[str, ag.ToolCall] = {}
        self._latest_reply: dict[str | None, str] = {}

    def recall(self, event: events.Event) -> None:
        """Take in an event from before this request, which reaches the client only in a snapshot."""
        for _ in self.tell(event):
            pass

    def snapshot(self) -> ag.BaseEvent:
        return ag.MessagesSnapshotEvent(messages=[each.model_copy(deep=True) for each in self._messages.values()])

    def catch_up(self) -> ag.BaseEvent:
        """End the recalling. Each request announces its own sub-agents and opens its own messages."""
        self._open.clear()
        for subagent in self._subagents.values():
            subagent.announced = False
        return self.snapshot()

    def tell(self, event: events.Event) -> Told:
        address = event.address
        self._notice_subagent(event)
        yield from self._announce(self._subagent_at(address))
        match event:
            case events.TextDelta():
                yield from self._say(address, event.text)
            case events.ReasoningDelta():
                yield from self._reason(address, event.text)
            case events.Retracted():
                yield from self._retract(address)
            case events.Replied():
                self._latest_reply[self._owner(address)] = self._id(address)
                yield from self._close_speech(address)
            case events.ToolCalled():
                yield from self._call(address, event.name, event.arguments)
            case events.Interrupted(interrupt=interrupt) if interrupt.kind == "approval":
                yield from self._call(address, interrupt.info["tool"], interrupt.info["arguments"])
            case events.ToolReturned():
                yield from self._return(event)
            case events.Finished():
                yield from self._close_speech(address)
                if event.outcome == "done":
                    yield from self._end_subagents(address, None)
            case events.Custom():
                yield ag.CustomEvent(name="emit", value=_plain(event.data), subagent_run_id=self._owner(address))

    def finish(self, result: Result[Any], thread_id: str, request_id: str, usage: list[ag.TokenUsage]) -> Told:
        for message_id in list(self._open):
            yield from self._close(message_id)
        for address, subagent in reversed(self._subagents.items()):
            if result.status == "paused" and subagent.announced and not subagent.ended:
                waiting = [self._id(each.id) for each in result.interrupts if is_within(each.address, address)]
                suspended = ag.SubagentFinishedSuspendedOutcome(interrupt_ids=waiting or None)
                yield ag.SubagentFinishedEvent(subagent_run_id=self._id(address), outcome=suspended)
            elif result.status != "paused":
                yield from self._end_subagents(address, result.error.message if result.error else "It was stopped.")
        finished = ag.RunFinishedEvent(thread_id=thread_id, run_id=request_id, usage=usage)
        if result.status == "completed":
            finished.outcome, finished.result = ag.RunFinishedSuccessOutcome(), _plain(plain_data(result.output))
        elif result.status == "cancelled":
            finished.outcome = ag.RunFinishedCancelledOutcome()
        elif result.error:
            yield ag.RunErrorEvent(message=result.error.message, code=result.error.code, usage=usage)
            return
        else:
            interrupts = [
                shown(each, self._owner(each.address), self._call_id(each.address), _plain(each.info))
                for each in result.interrupts
            ]
            finished.outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        yield finished

    def _id(self, address: str) -> str:
        return f"{self._run_id}:{address}"

    def _call_id(self, address: str) -> str | None:
        return self._id(address) if address in self._calls else None

    def _subagent_at(self, address: str) -> str:
        """The address of the nearest sub-agent at or above this one, or nothing for the root."""
        while address and address not in self._subagents:
            address = dirname(address)
        return address

    def _owner(self, address: str) -> str | None:
        subagent = self._subagent_at(address)
        return self._id(subagent) if subagent else None

    def _notice_subagent(self, event: events.Event) -> None:
        parent = dirname(event.address)
        if isinstance(event, events.Started) and event.kind == "agent" and parent:
            self._subagents.setdefault(event.address, _Subagent(name_of(event.address)))
        # An agent that serves as a tool has no start of its own: it shows itself by speaking inside the call.
        elif isinstance(event, events.TextDelta | events.ReasoningDelta | events.Replied) and parent in self._calls:
            self._subagents.setdefault(parent, _Subagent(event.agent or name_of(parent)))

    def _announce(self, address: str) -> Told:
        subagent = self._subagents.get(address)
        if subagent and not subagent.announced:
            yield from self._announce(self._subagent_at(dirname(address)))
            subagent.announced = True
            yield ag.SubagentStartedEvent(
                subagent_run_id=self._id(address),
                name=subagent.name,
                parent_subagent_run_id=self._owner(dirname(address)),
                parent_tool_call_id=self._call_id(address),
            )

    def _end_subagents(self, within: str, error: str | None) -> Told:
        for address, subagent in reversed(self._subagents.items()):
            if subagent.announced and not subagent.ended and is_within(address, within):
                subagent.ended = True
                if error is None:
                    yield ag.SubagentFinishedEvent(subagent_run_id=self._id(address))
                else:
                    yield ag.SubagentErrorEvent(subagent_run_id=self._id(address), message=error)

    def _reply(self, message_id: str, owner: str | None) -> ag.AssistantMessage:
        message = self._messages.get(message_id)
        if not isinstance(message, ag.AssistantMessage):
            message = self._messages[message_id] = ag.AssistantMessage(id=message_id, subagent_run_id=owner)
        return message

    def _say(self, address: str, text: str) -> Told:
        message = self._reply(self._id(address), self._owner(address))
        yield from self._close(f"{message.id}:reasoning")
        if message.id not in self._open:
            self._open[message.id] = message
            yield ag.TextMessageStartEvent(
                message_id=message.id, role="assistant", subagent_run_id=message.subagent_run_id
            )
        message.content = (message.content or "") + text
        yield ag.TextMessageContentEvent(message_id=message.id, delta=text, subagent_run_id=message.subagent_run_id)

    def _reason(self, address: str, text: str) -> Told:
        message_id, owner = f"{self._id(address)}:reasoning", self._owner(address)
        message = self._messages.get(message_id)
        if not isinstance(message, ag.ReasoningMessage):
            message = self._messages[message_id] = ag.ReasoningMessage(id=message_id, content="", subagent_run_id=owner)
        if message_id not in self._open:
            self._open[message_id] = message
            yield ag.ReasoningStartEvent(message_id=message_id, subagent_run_id=owner)
            yield ag.ReasoningMessageStartEvent(message_id=message_id, subagent_run_id=owner)
        message.content += text
        yield ag.ReasoningMessageContentEvent(message_id=message_id, delta=text, subagent_run_id=owner)

    def _close(self, message_id: str) -> Told:
        match self._open.pop(message_id, None):
            case ag.AssistantMessage(subagent_run_id=owner):
                yield ag.TextMessageEndEvent(message_id=message_id, subagent_run_id=owner)
            case ag.ReasoningMessage(subagent_run_id=owner):
                yield ag.ReasoningMessageEndEvent(message_id=message_id, subagent_run_id=owner)
                yield ag.ReasoningEndEvent(message_id=message_id, subagent_run_id=owner)

    def _close_speech(self, address: str) -> Told:
        yield from self._close(f"{self._id(address)}:reasoning")
        yield from self._close(self._id(address))

    def _retract(self, address: str) -> Told:
        yield from self._close_speech(address)
        text = self._messages.pop(self._id(address), None)
        reasoning = self._messages.get(f"{self._id(address)}:reasoning")
        if isinstance(reasoning, ag.ReasoningMessage):
            reasoning.content = ""
        if text or reasoning:
            yield self.snapshot()

    def _call(self, address: str, name: str, arguments: dict[str, Any]) -> Told:
        text = json_text(arguments)
        if known := self._calls.get(address):
            if json.loads(known.function.arguments) != json.loads(text):
                known.function.arguments = text
                yield self.snapshot()
            return
        call_id, owner = self._id(address), self._owner(dirname(address))
        call = self._calls[address] = ag.ToolCall(id=call_id, function=ag.FunctionCall(name=name, arguments=text))
        reply = self._reply(self._latest_reply.get(owner, f"{call_id}:call"), owner)
        reply.tool_calls = [*(reply.tool_calls or ()), call]
        yield ag.ToolCallStartEvent(
            tool_call_id=call_id, tool_call_name=name, parent_message_id=reply.id, subagent_run_id=owner
        )
        yield ag.ToolCallArgsEvent(tool_call_id=call_id, delta=text, subagent_run_id=owner)
        yield ag.ToolCallEndEvent(tool_call_id=call_id, subagent_run_id=owner)

    def _return(self, event: events.ToolReturned) -> Told:
        address, result = event.address, event.result
        if address not in self._calls:
            yield from self._call(address, result.name, {})
        error = result.text if result.is_error else None
        yield from self._close_speech(address)
        yield from self._end_subagents(address, error)
        call_id, owner = self._id(address), self._owner(dirname(address))
        message_id = f"{call_id}:result"
        self._messages[message_id] = ag.ToolMessage(
            id=message_id, tool_call_id=call_id, content=result.text, error=error, subagent_run_id=owner
        )
        yield ag.ToolCallResultEvent(
            message_id=message_id, tool_call_id=call_id, content=result.text, role="tool", subagent_run_id=owner
        )


def _plain(value: Any) -> Any:
    return json.loads(json_text(value))

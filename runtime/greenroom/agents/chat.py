"""Several turns with one agent, inside one run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from greenroom.agents.flow_agent import as_text
from greenroom.agents.history import EDIT, apply_edit
from greenroom.compose.runnable import Runnable
from greenroom.core.frame import current_frame
from greenroom.core.steps.calls import DurableCall
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message, as_messages

Out = TypeVar("Out")


class Chat(Generic[Out]):
    """A conversation with one agent, which reads its earlier turns with their tool calls. `agent.chat()` makes one.

    Each turn is a recorded call that holds what it added to the history, so a function that restarts gets it all back.
    """

    def __init__(self, agent: Runnable[Any, Out]) -> None:
        if (frame := current_frame.get()) is None:
            raise DefinitionError(
                "agent.chat() works inside a run: in a custom agent, a node or a tool. "
                "Outside one, hold turns with runner.run(..., session=...)."
            )
        self._agent, self._scope, self._busy = agent, frame.scope, False
        self._messages: list[Message] = []
        # The addresses of the first and the latest turn.
        self._first = self._latest = ""

    @property
    def messages(self) -> Sequence[Message]:
        """The history that the next turn starts from."""
        return tuple(self._messages)

    async def send(self, input: str | Message | Sequence[Message] | BaseModel, *, key: Any = None) -> Out:
        """Take one turn, and return the agent's output. A turn that raises is left out of the history."""
        agent, caller = self._agent, current_frame.get()
        if caller is None or caller.scope is not self._scope:
            # A step that has finished is not entered again, so after a restart its turns would be missing.
            raise DefinitionError(f"A chat with {agent.name!r} is used outside the step that made it. Make it there.")
        if self._busy:
            raise DefinitionError(f"A chat with {agent.name!r} takes one turn at a time. Await each send.")
        given, after = [*self._messages, *as_messages(input)], self._latest.rpartition("/")[2]
        identity = caller.identify(agent.name, {"input": input, "after": after}, None if key is None else [after, key])
        call = DurableCall(caller, identity)
        call.intent = replace(call.intent, chat=self._first or call.frame.address)
        self._busy = True
        try:
            output, done = await caller.scope.tracker.track(partial(agent.run_call, caller, call, given))
        finally:
            self._busy = False
        self._messages = given if done.history is None else apply_edit(given, EDIT.load(done.history))
        if done.history is None or done.fallback:
            self._messages.append(Message.assistant(as_text(agent.reply_codec.dump(output))))
        self._first, self._latest = self._first or call.frame.address, call.frame.address
        return output

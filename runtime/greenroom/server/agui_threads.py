"""Which run an AG-UI request means. A thread is a session, and an edit branches it into another session."""

from base64 import b64decode
from collections.abc import Sequence
from functools import partial
from typing import Any

from ag_ui import core as ag
from pydantic import ValidationError

from greenroom.core.addresses import digest
from greenroom.core.codec import MESSAGES, explain
from greenroom.core.journal.records import Created
from greenroom.runner.client.run import Run
from greenroom.runner.runner import Runner
from greenroom.schema.errors import Conflict, InvalidInput, SessionBusy
from greenroom.schema.messages import Audio, Content, File, Image, Message, Text
from greenroom.server.inputs import MAX_NEW_MESSAGES
from greenroom.stores.entities import UNFINISHED, RunFilter, RunRow

# How many of a thread's latest user messages are compared with what is stored.
CHECKED_MESSAGES = 200
_RUN_PREFIX = "agui-"
_MEDIA: dict[str, type[Image | Audio | File]] = {"image": Image, "audio": Audio, "document": File}


class Thread:
    """One tenant's thread. A run is named after the user message that began it, so no message begins two."""

    def __init__(self, runner: Runner[Any, Any], tenant: str, id: str, root: str | None) -> None:
        self._runner, self._tenant, self._id, self._root = runner, tenant, id, runner.root_named(root)
        self._branch_prefix = f"{id[:200]}~{digest(id, size=4).hex()}"

    def holds(self, row: RunRow) -> bool:
        return row.session == self._id or (row.session or "").startswith(self._branch_prefix)

    async def new_messages(self, messages: Sequence[ag.Message]) -> list[ag.UserMessage]:
        """The last stretch of user messages."""
        new: list[ag.UserMessage] = []
        for message in reversed(messages):
            if isinstance(message, ag.UserMessage):
                # A turn that failed before any reply leaves its message right before the next turn's.
                if new and await self._runner.store.find(self._tenant, self._run_id(message)):
                    break
                new.insert(0, message)
                if len(new) > MAX_NEW_MESSAGES:
                    raise InvalidInput(f"A turn takes at most {MAX_NEW_MESSAGES} new user messages.")
            elif new and message.role not in ("system", "developer"):
                break
        if not new:
            raise InvalidInput("Send a user message, or resume entries for the thread's interrupts.")
        return new

    async def turn(self, messages: Sequence[ag.Message], new: Sequence[ag.UserMessage]) -> Run[Any]:
        """Start the turn that ends these messages, or rejoin it."""
        runner, tenant, said = self._runner, self._tenant, [_message(each) for each in new]
        start = partial(runner.run, root=self._root.name, tenant=tenant)
        if self._root.kind != "agent":
            return start(self._graph_input(said), run_id=self._run_id(new[-1]), session=self._id)
        users = [each for each in messages if isinstance(each, ag.UserMessage)][-CHECKED_MESSAGES:]
        *earlier, (begun, original) = await self._runs_of(users)
        for message, (row, unedited) in zip(users, earlier, strict=False):
            if unedited and not row:
                raise Conflict(f"Message {message.id[:300]!r} was edited. Send it again as the thread's last message.")
        if begun:
            return runner.attach(begun.run_id, tenant=tenant)
        run_id = self._run_id(new[-1], edited=original is not None)
        previous = next((row for row, _ in reversed(earlier) if row), None)
        if original and not previous:
            previous = await self._latest(original.session, before=original.key)
        base = previous or original
        session = base.session if base else self._id
        latest = await self._latest(session) if base else None
        if latest is None or latest.run_id in (run_id, previous and previous.run_id):
            return start(said, run_id=run_id, session=session)
        if latest.status in UNFINISHED:
            raise SessionBusy(f"Run {latest.run_id} of this thread is {latest.status}. Finish it before you edit.")
        history = await runner.messages(previous.run_id, tenant=tenant) if previous else []
        found = await runner.files(previous.run_id, tenant=tenant) if previous else {}
        files = {path: text for path, text in found.items() if isinstance(text, str)}
        branch = self._branch_prefix + digest(run_id, size=8).hex()
        return start([*history, *said], run_id=run_id, session=branch, files=files)

    async def _latest(self, session: str | None, before: int | None = None) -> RunRow | None:
        """Turns that came by another route are unknown to the client, which is no sign of an edit."""
        rows = await self._runner.store.runs(RunFilter(self._tenant, session=session, before=before))
        return next((row for row in rows if row.run_id.startswith(_RUN_PREFIX)), None)

    async def _runs_of(self, users: Sequence[ag.UserMessage]) -> list[tuple[RunRow | None, RunRow | None]]:
        """For each message, the run that it began as it now reads, and the first run that its id began."""
        ids = [(self._run_id(each), self._run_id(each, edited=True)) for each in users]
        stored = await self._runner.store.stored(self._tenant, [id for pair in ids for id in pair])
        if other := next((each.row.root for each in stored.values() if each.row.root != self._root.name), None):
            raise Conflict(f"Thread {self._id!r} belongs to {other!r}. Start another for {self._root.name!r}.")
        found: list[tuple[RunRow | None, RunRow | None]] = []
        for message, (first_id, edited_id) in zip(users, ids, strict=True):
            first, current = stored.get(first_id), stored.get(edited_id)
            if first and not current:
                recorded = MESSAGES.load(first.created.read(Created).input[-1:])
                current = first if recorded == [self._root.redactor.message(_message(message))] else None
            found.append((current.row if current else None, first.row if first else None))
        return found

    def _run_id(self, message: ag.UserMessage, edited: bool = False) -> str:
        content = [message.model_dump_json(include={"content"})] if edited else []
        return _RUN_PREFIX + digest(self._id, message.id, *content, size=12).hex()

    def _graph_input(self, messages: list[Message]) -> Any:
        if not all(isinstance(block, Text) for message in messages for block in message.content):
            raise InvalidInput("A graph takes only text.")
        text, codec = "\n\n".join(message.text for message in messages), self._root.request_codec
        try:
            return text if codec.annotation in (str, Any) else codec.adapter.validate_json(text, extra="forbid")
        except ValidationError as error:
            raise InvalidInput(f"Send the graph's input as JSON in the message: {explain(error)}") from None


def _message(message: ag.UserMessage) -> Message:
    if isinstance(message.content, str):
        return Message.user(message.content)
    return Message.user(*map(_content, message.content))


def _content(part: Any) -> Content:
    if isinstance(part, ag.TextPart):
        return Text(part.text)
    if part.type not in _MEDIA or not isinstance(part.source, ag.DataSource):
        raise InvalidInput("A message takes text, and images, audio or documents as inline data.")
    try:
        return _MEDIA[part.type](data=b64decode(part.source.value, validate=True), media_type=part.source.mime_type)
    except ValueError:
        raise InvalidInput("Inline data must be base64.") from None

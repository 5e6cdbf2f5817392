"""Keeping a box in step with the workspace.

The workspace is the truth and a box is a cache of it. Each piece of work first brings the box up to date. What it
then changed is committed in one record with its result, so it has either happened whole or not at all.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from greenroom.components.tools.base import ToolError
from greenroom.core.frame import Frame
from greenroom.core.journal.records import FileChange
from greenroom.core.signals import Halt
from greenroom.sandbox.protocol import Backend, Box, BoxLost, BoxSpec
from greenroom.schema.errors import Conflict, Failure, FileError, HostError
from greenroom.workspace.files import WorkspaceService
from greenroom.workspace.table import Entry, is_file_path

T = TypeVar("T")
MAX_CHANGE_BYTES = 24_000_000
_MAX_TRIES = 5
_USE_TMP = "Keep large or temporary files in /tmp."


@dataclass
class Outcome:
    """What work in a box came to. `notes` are entries to store beside its files, such as a shell's state."""

    text: str = ""
    failed: bool = False
    notes: dict[str, Entry] = field(default_factory=dict)


class Discard(Exception):
    """Raised with a reason, to drop a box along with all that it has not committed."""


class Layer:
    """One session's box on this worker."""

    usable = True

    def __init__(self, backend: Backend, spec: Callable[[], BoxSpec], folder: str) -> None:
        self._backend, self._spec, self._folder, self._turn = backend, spec, folder, asyncio.Lock()
        self._box: Box | None = None
        # The fingerprint of each entry that the box has from the workspace, and how far it has read.
        self._held: dict[str, bytes] = {}
        self._cursor = ""
        self.notes: dict[str, Entry] = {}

    async def look(self, frame: Frame, work: Callable[[Box], Awaitable[T]], *, update: bool) -> T:
        async def looking() -> T:
            if update or self._box is None:
                await self._update(frame, "")
            assert self._box
            return await work(self._box)

        return await self._alone(looking)

    async def change(self, frame: Frame, work: Callable[[Box], Awaitable[Outcome]], *, repeatable: bool) -> Outcome:
        """Do the work, unless it is on record. If it is `repeatable`, a clash with another agent does it again."""
        address = f"{frame.place}/{frame.scope.calls.count(frame.address, 'sandbox')}/layer"

        async def changing() -> Outcome:
            for tries_left in reversed(range(_MAX_TRIES if repeatable else 1)):
                if recorded := await self._update(frame, address):
                    return Outcome(recorded.text, recorded.failed)
                assert self._box
                outcome = await work(self._box)
                refusal = await self._commit(frame, address, self._box, outcome)
                if refusal is None:
                    return outcome
                if refusal.code != Conflict.code or not tries_left:
                    break
            assert refusal
            return Outcome(f"Its changes to files were undone. {refusal.message}\n{outcome.text}".rstrip(), failed=True)

        return await self._alone(changing)

    async def _alone(self, work: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            try:
                return await work()
            except (FileError, ToolError):
                raise
            except BaseException as error:
                # Work that was cut short may have left half of its changes.
                await asyncio.shield(self.close())
                if isinstance(error, Discard | BoxLost | OSError):
                    raise ToolError(
                        f"{error} Its changes to files were undone, and the sandbox starts again with an empty /tmp."
                    ) from None
                raise

    async def _update(self, frame: Frame, address: str) -> FileChange | None:
        reply = await frame.env.journal.request(WorkspaceService.read_layer, self._cursor, address, self._folder)
        if isinstance(reply, Failure):
            raise Halt(Failure(reply.code, reply.message, frame.address))
        cursor, is_whole, rows, recorded = reply
        if recorded:
            return recorded
        if self._box is None:
            try:
                self._box = await self._backend.open(await asyncio.to_thread(self._spec))
            except BoxLost as error:
                raise Halt(Failure(HostError.code, str(error), frame.address)) from None
        entries: dict[str, Entry | None] = dict.fromkeys(self._held if is_whole else ())
        entries |= {path: Entry(*row) if row else None for path, row in rows.items()}
        news = {path: each for path, each in entries.items() if (each and each.fingerprint) != self._held.get(path)}
        if files := {path: each for path, each in news.items() if is_file_path(path)}:
            await self._box.put(files)
        for path, entry in news.items():
            self._hold(path, entry)
        self._cursor = cursor
        return None

    def _hold(self, path: str, entry: Entry | None) -> None:
        self._held.pop(path, None)
        self.notes.pop(path, None)
        if entry and (entry.mode or entry.original):
            self._held[path] = entry.fingerprint
            if not is_file_path(path):
                self.notes[path] = entry

    async def _commit(self, frame: Frame, address: str, box: Box, outcome: Outcome) -> Failure | None:
        if (found := await box.changes(MAX_CHANGE_BYTES)) is None:
            raise Discard(f"One call can change at most {MAX_CHANGE_BYTES:,} bytes of files. {_USE_TMP}")
        found = {path: each for path, each in found.items() if is_file_path(path)} | outcome.notes
        changed = {path: e for path, e in found.items() if e.fingerprint != self._held.get(path, e.original)}
        redactor = frame.env.recorder.redactor
        outcome.text = redactor.text(outcome.text)
        refusal = _refusal(changed, redactor.text if redactor else None)
        if refusal is None:
            rows = {path: [*each] for path, each in changed.items()}
            change = FileChange("layer", "", outcome.text, entries=rows, failed=outcome.failed)
            expected = {path: self._held.get(path, b"") for path in changed}
            refusal = await frame.env.journal.request(WorkspaceService.change, address, change, expected)
        for path, entry in changed.items():
            self._hold(path, entry)
        if refusal:
            # Nothing matches these, so the next update puts back what the workspace has.
            self._held |= dict.fromkeys(changed, secrets.token_bytes())
            self._cursor = ""
        return refusal

    async def close(self) -> None:
        box, self._box, self._held, self._cursor, self.notes = self._box, None, {}, "", {}
        if box:
            with suppress(BoxLost):
                await box.close()


def _refusal(changed: dict[str, Entry], redact: Callable[[str], str] | None) -> Failure | None:
    for path, entry in changed.items():
        if path.encode(errors="replace").decode() != path:
            return Failure(FileError.code, f"The name {path!a} is not UTF-8. Choose another.")
        # A redacted copy would be another file, and --apply would write that over the real one.
        if redact and redact(text := f"{path}\n{entry.data.decode(errors='replace')}") != text:
            where = repr(redact(path)) if is_file_path(path) else "A variable"
            return Failure(FileError.code, f"{where} holds text that is hidden from you, so it cannot be stored.")
    return None

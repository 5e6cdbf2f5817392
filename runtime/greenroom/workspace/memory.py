"""Notes that outlast sessions. Runs of any process share them, so they live in the store and in no coordinator."""

from collections.abc import Mapping
from dataclasses import dataclass

from greenroom.core.addresses import scope_key
from greenroom.schema.errors import Conflict, Failure, FileError, FileMissing
from greenroom.stores.entities import NoteWrite, RunRow
from greenroom.stores.protocol import Store
from greenroom.workspace.table import edited

MAX_NOTES = 100
MAX_NOTE_CHARS = 8_000


@dataclass
class MemoryService:
    """The notes of a run's tenant, as the run's owner reads and changes them."""

    store: Store
    run: RunRow

    async def read(self, scope: str, wanted: str | None) -> dict[str, str]:
        """The notes of a scope. If one is `wanted`, the others come without their text."""
        notes = (await self.store.memory(self.run.tenant, scope)).notes
        return {name: text if wanted in (name, None) else "" for name, text in notes.items()}

    async def change(self, scope: str, address: str, name: str, old: str | None, new: str) -> Failure | None:
        """Replace `old` in a note, or with None add to it. The step at `address` does so only once."""
        receipt, refused_at = scope_key(f"{address}/(memory)"), None
        while True:
            # In this order, an earlier attempt that lands between the two reads is seen or moves the revision.
            found = await self.store.memory(self.run.tenant, scope)
            if (await self.store.scope(self.run.key, receipt))[0]:
                return None
            if found.revision == refused_at:
                raise Conflict("Another Runner has taken this run over.")
            try:
                text = _changed(found.notes, name, old, new)
            except FileError as error:
                return Failure.of(error)
            if await self.store.write_note(self.run, NoteWrite(scope, found.revision, name, text, receipt)):
                return None
            refused_at = found.revision


def note_in(notes: Mapping[str, str], name: str) -> str:
    if name not in notes:
        raise FileMissing(f"There is no note {name!r}. The notes are: {', '.join(notes) or 'none'}.")
    return notes[name]


def _changed(notes: Mapping[str, str], name: str, old: str | None, new: str) -> str:
    if old is None:
        text = f"{notes.get(name, '')}\n{new}".strip()
    else:
        text = edited(note_in(notes, name), old, new, False).strip()
    if len(text) > MAX_NOTE_CHARS:
        raise FileError(f"A note holds at most {MAX_NOTE_CHARS:,} characters. Shorten it, or start another.")
    if name not in notes and len(notes) >= MAX_NOTES:
        raise FileError(f"There are {MAX_NOTES} notes, which is the most. Add to one of them, or empty one.")
    return text

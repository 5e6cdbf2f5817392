"""A workspace as it is stored: the changes in the journals of a session's runs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from greenroom.core.addresses import FILES_SCOPE
from greenroom.core.codec import unpack
from greenroom.core.journal.records import FileChange, Past, Record
from greenroom.schema.errors import FileError, InvalidInput
from greenroom.stores.protocol import RunRow, Store
from greenroom.stores.queries import past_of
from greenroom.workspace.table import FileTable, checked_text, file_path


def file_record(address: str, change: FileChange) -> Record:
    return Record.of(FILES_SCOPE, address, "decision", change)


def checked_files(files: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(files, Mapping):
        raise InvalidInput('files maps paths to text: files={"notes.md": "..."}.')
    table = FileTable()
    for path, text in files.items():
        try:
            if (clean := file_path(path)) in table.texts:
                raise FileError("Another of the paths names the same file. Keep one.")
            table.apply(FileChange("write", clean, checked_text(text)))
        except FileError as error:
            raise InvalidInput(f"files[{path!r:.80}]: {error}") from None
    return table.texts


def opening_records(created: Record, files: Mapping[str, str]) -> list[Record]:
    """The records, right after a run's first, that put these files in. They belong to no step."""
    records = [file_record("", change) for change in writes_of(files)]
    for seq, record in enumerate(records, created.seq + 1):
        record.seq, record.at = seq, created.at
    return records


def writes_of(files: Mapping[str, str]) -> list[FileChange]:
    return [FileChange("write", path, text) for path, text in files.items()]


def files_after(past: Past) -> dict[str, str]:
    earlier = writes_of(unpack(past.session_snapshot)) if past.session_snapshot else []
    return fold([*earlier, *(record.read(FileChange) for turn in past.turns for record in turn)]).texts


async def stored_files(store: Store, row: RunRow) -> dict[str, str]:
    past, (_, own) = await past_of(store, row, FILES_SCOPE), await store.scope(row.key, FILES_SCOPE)
    return dict(sorted(files_after(replace(past, turns=[*past.turns, own])).items()))


def fold(changes: Iterable[FileChange]) -> FileTable:
    table = FileTable()
    for change in changes:
        table.replay(change)
    return table

"""Records, as JSON Lines, CSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, BinaryIO, Protocol

from greenroom.jobs.formats import Format
from greenroom.schema.errors import InvalidInput
from greenroom.schema.usage import Usage

GROUP_ROWS = 10_000
GROUP_CHARACTERS = 16 << 20
_COUNTS = [each.name for each in fields(Usage) if each.name != "cost"]
# Spreadsheets run a cell that starts with one of these, some of them after spaces or in their full-width forms.
_FORMULA = re.compile("[\t\r\n]|[\\s\x00\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_OWN_FIELDS = ("id", "sample", "status", "output", "error", "scores", "score_error", "usage")
Record = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Layout:
    """Which fields a job's records have. `text_output` is whether every output is text."""

    text_output: bool
    sampled: bool = False
    scored: bool = False
    kept: Sequence[str] = ()

    def __post_init__(self) -> None:
        if taken := [name for name in self.kept if name in _OWN_FIELDS]:
            raise InvalidInput(f"Records have a field {taken[0]!r} of their own. Rename that column to keep it.")

    @property
    def names(self) -> list[str]:
        wanted = {"sample": self.sampled, "scores": self.scored, "score_error": self.scored}
        return ["id", *dict.fromkeys(self.kept), *(name for name in _OWN_FIELDS[1:] if wanted.get(name, True))]


class Writer(Protocol):
    def add(self, record: Record) -> None: ...

    def close(self) -> None: ...


def writer_for(file: BinaryIO, format: Format, layout: Layout) -> Writer:
    """Records hold JSON data, and the writer takes from each the fields of its layout."""
    if format == "parquet":
        return _ParquetTable(file, layout)
    return _CsvTable(file, layout) if format == "csv" else _JsonLines(file, layout.names)


@dataclass
class _JsonLines:
    _file: BinaryIO
    _names: list[str]

    def add(self, record: Record) -> None:
        self._file.write(json.dumps({name: record[name] for name in self._names}).encode() + b"\n")

    def close(self) -> None: ...


class _CsvTable:
    """Every cell is quoted, so that a spreadsheet that splits at semicolons finds no formula inside one either."""

    def __init__(self, file: BinaryIO, layout: Layout) -> None:
        self._file, self._names = file, [name for name in layout.names if name != "usage"]
        self._counts = [*_COUNTS, "cost"]
        if taken := [name for name in layout.kept if name in self._counts]:
            raise InvalidInput(f"CSV records have a column {taken[0]!r} of their own. Rename yours, or write .jsonl.")
        # Without the mark, Excel takes the file for another encoding.
        file.write("\ufeff".encode())
        self._write([*self._names, *self._counts])

    def add(self, record: Record) -> None:
        flat = record | {name: record[name]["message"] for name in ("error", "score_error") if record[name]}
        self._write([*(flat[name] for name in self._names), *(record["usage"][name] for name in self._counts)])

    def _write(self, values: list[Any]) -> None:
        cells = [f"'{each}" if isinstance(each, str) and _FORMULA.match(each) else _as_text(each) for each in values]
        csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
        self._file.write(line.getvalue().encode(errors="backslashreplace"))

    def close(self) -> None: ...


class _ParquetTable:
    """An output that is not text is stored as JSON, so that the schema never depends on which rows came first."""

    def __init__(self, file: BinaryIO, layout: Layout) -> None:
        import pyarrow
        from pyarrow import parquet

        text = pyarrow.string()
        error = pyarrow.struct({"code": text, "message": text})
        usage = pyarrow.struct(dict.fromkeys(_COUNTS, pyarrow.int64()) | {"cost": text})
        scores = pyarrow.map_(text, pyarrow.float64())
        types = {"sample": pyarrow.int64(), "error": error, "scores": scores, "score_error": error, "usage": usage}
        schema = pyarrow.schema({name: types.get(name, text) for name in layout.names})
        self._writer = parquet.ParquetWriter(file, schema)
        self._table_of = partial(pyarrow.Table.from_pylist, schema=schema)
        self._layout, self._records, self._characters = layout, list[Record](), 0

    def add(self, record: Record) -> None:
        texts = {name: _as_text(record[name]) for name in ("id", "output", *self._layout.kept)}
        if record["status"] == "completed" and not self._layout.text_output:
            texts["output"] = json.dumps(record["output"])
        record = record | {name: text and _encodable(text) for name, text in texts.items()}
        for name in "error", "score_error":
            record[name] = record[name] and record[name] | {"message": _encodable(record[name]["message"])}
        self._records.append(record)
        self._characters += sum(len(text or "") for text in texts.values())
        if len(self._records) >= GROUP_ROWS or self._characters >= GROUP_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if self._records:
            self._writer.write_table(self._table_of(self._records))
        self._records, self._characters = [], 0

    def close(self) -> None:
        with self._writer:
            self.flush()


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

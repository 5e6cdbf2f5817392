"""Records, as JSON Lines or Parquet."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, BinaryIO

from greenroom.cli.wording import as_data
from greenroom.jobs.formats import Format
from greenroom.runner.client.run import Result
from greenroom.schema.usage import Usage

GROUP_ROWS = 10_000
GROUP_CHARACTERS = 16 << 20
_COUNTS = [each.name for each in fields(Usage) if each.name != "cost"]
Record = dict[str, Any]


def record_of(key: str, place: str, result: Result[Any]) -> Record:
    output = result.output if result.status == "completed" else None
    cost = None if result.usage.cost is None else f"{result.usage.cost:f}"
    return {
        "id": key,
        "status": result.status,
        "output": output if isinstance(output, str) else as_data(output),
        "error": result.error and {"code": result.error.code, "message": f"{place}: {result.error.message}"},
        "usage": {name: getattr(result.usage, name) for name in _COUNTS} | {"cost": cost},
    }


@contextmanager
def writing(file: BinaryIO, format: Format, *, text_output: bool) -> Iterator[Callable[[Record], object]]:
    if format == "jsonl":
        yield lambda record: file.write(json.dumps(record).encode() + b"\n")
        return
    table = _ParquetTable(file, text_output)
    with table.writer:
        yield table.add
        table.flush()


class _ParquetTable:
    """An output that is not text is stored as JSON, so that the schema never depends on which rows came first."""

    def __init__(self, file: BinaryIO, text_output: bool) -> None:
        import pyarrow
        from pyarrow import parquet

        text = pyarrow.string()
        error = pyarrow.struct({"code": text, "message": text})
        usage = pyarrow.struct(dict.fromkeys(_COUNTS, pyarrow.int64()) | {"cost": text})
        schema = pyarrow.schema({"id": text, "status": text, "output": text, "error": error, "usage": usage})
        self.writer = parquet.ParquetWriter(file, schema)
        self._table_of = partial(pyarrow.Table.from_pylist, schema=schema)
        self._text_output, self._records, self._characters = text_output, list[Record](), 0

    def add(self, record: Record) -> None:
        output, error = record["output"], record["error"]
        if record["status"] == "completed":
            output = _encodable(output) if self._text_output else json.dumps(output)
        error = error and error | {"message": _encodable(error["message"])}
        self._records.append(record | {"id": _encodable(record["id"]), "output": output, "error": error})
        self._characters += len(output or "")
        if len(self._records) >= GROUP_ROWS or self._characters >= GROUP_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if self._records:
            self.writer.write_table(self._table_of(self._records))
        self._records, self._characters = [], 0


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

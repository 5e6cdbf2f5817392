"""The rows of an input file, one at a time. A row that cannot be read is still a row, with a problem."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from greenroom.core.codec import MAX_VALUE_BYTES
from greenroom.jobs.formats import READABLE, format_of
from greenroom.schema.errors import InvalidInput

PARQUET_BATCH_ROWS = 256
_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_NOT_UTF8 = "This holds a NUL or bytes that are not UTF-8. Save the file as plain UTF-8 text."


@dataclass(frozen=True, slots=True)
class Row:
    """`place` is for people, such as "Line 7". Only a CSV row has a `separator`."""

    place: str
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    separator: str = ""

    @property
    def untyped(self) -> bool:
        """Whether the fields are all text, as CSV knows nothing else."""
        return bool(self.separator)


def read_rows(path: Path) -> Iterator[Row]:
    reader = {"jsonl": _json_rows, "csv": _csv_rows, "parquet": _parquet_rows}[format_of(path, READABLE)]
    try:
        if not path.is_file():
            raise InvalidInput(f"There is no file {path}. Check the path, which starts from {Path.cwd()}.")
        yield from reader(path)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror or error}. Check the file.") from None


def _lines(path: Path, newline: str | None) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline=newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_VALUE_BYTES + 1), ""), 1):
            if len(line) > MAX_VALUE_BYTES:
                raise InvalidInput(f"Line {number} of {path} is over {MAX_VALUE_BYTES >> 20} MB. Split or remove it.")
            if number == 1 and "\x00" in line:
                raise InvalidInput(f"{path} is not UTF-8 text. Save it as UTF-8.")
            yield line


def _json_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, None), 1):
        # Files that were joined with cat keep their byte order marks.
        if text := line.lstrip("\ufeff").strip():
            yield _json_row(f"Line {number}", text)


def _json_row(place: str, text: str) -> Row:
    if _UNDECODED.search(text):
        return Row(place, problem=_NOT_UTF8)
    mend = 'Write one object on each line, such as {"input": "..."}.'
    try:
        value = from_json(text)
    except ValueError as error:
        return Row(place, problem=f"This is not JSON ({str(error).replace('line 1 ', '')}). {mend}")
    return Row(place, value) if isinstance(value, dict) else Row(place, problem=f"This is not an object. {mend}")


def _csv_rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_VALUE_BYTES)
    lines = _lines(path, "")
    skipped, first = next(((count, line) for count, line in enumerate(lines) if line.strip(",; \t\r\n")), (0, ""))
    if declared := re.fullmatch(r"sep=([,;\t|])\s*", first):
        delimiter, skipped = declared[1], skipped + 1
    else:
        usual = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
        delimiter, lines = max(usual, key=re.sub('"[^"]*"', "", first).count), chain([first], lines)
    reader, names = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), list[str]()
    while True:
        before = reader.line_num
        place = f"Line {skipped + before + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'The quotes do not match ({error}). Close each quoted cell, and write a quote in one as "".'
            # Once a stray quote has swallowed further lines, nobody can tell where the rows begin.
            if not names or reader.line_num > before + 1:
                raise InvalidInput(f"{place} of {path}: {problem}") from None
            yield Row(place, problem=problem)
            continue
        if not any(map(str.strip, cells)):
            continue
        if not names:
            names = _column_names(path, cells)
        elif (row := _csv_row(place, names, cells, delimiter)) is not None:
            yield row


def _csv_row(place: str, names: list[str], cells: list[str], separator: str) -> Row | None:
    if [cell.strip().lstrip("\ufeff").lower() for cell in cells] == [name.lower() for name in names] and names[1:]:
        return None  # The header again, where two files were joined.
    if any(map(_UNDECODED.search, cells)):
        return Row(place, problem=_NOT_UTF8)
    if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
        counts = f"The header has {len(names)} cells and this row has {len(cells)}."
        return Row(place, problem=f"{counts} Give each column a cell, and quote cells that hold the separator.")
    return Row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name}, separator=separator)


def _column_names(path: Path, header: list[str]) -> list[str]:
    if any(map(_UNDECODED.search, header)):
        raise InvalidInput(f"{path} is not UTF-8 text. Save it as UTF-8.")
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InvalidInput(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    return names


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as source, parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
            _column_names(path, file.schema_arrow.names)
            batches = file.iter_batches(PARQUET_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, fields in enumerate(rows, 1):
                yield Row(f"Row {number}", fields)
    except (pyarrow.ArrowException, ValueError, OverflowError, KeyError) as error:
        raise InvalidInput(f"{path} cannot be read as Parquet ({error}). Export it again.") from None

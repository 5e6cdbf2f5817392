"""The rows of an input file, one at a time. A row that cannot be read is still a row, with a problem."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from greenroom.core.codec import MAX_VALUE_BYTES
from greenroom.jobs.cells import exact, exact_json
from greenroom.jobs.formats import READABLE, format_of
from greenroom.schema.errors import InvalidInput

PARQUET_BATCH_ROWS = 256
PARQUET_BATCH_BYTES = 8 << 20
# How far down a CSV file its header is looked for.
HEADER_LINES = 20
_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_NOT_UTF8 = "This holds a NUL or bytes that are not UTF-8. Save the file as plain UTF-8 text."


@dataclass(frozen=True, slots=True)
class Row:
    """`place` is for people, such as "Line 7". Only a CSV row has a `separator`."""

    place: str
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    separator: str = ""
    key: str = ""

    def name_of(self, name: str) -> str | None:
        """The row's own spelling of a field's name, which matches in any case."""
        return name if name in self.fields else next((own for own in self.fields if own.lower() == name.lower()), None)

    @property
    def untyped(self) -> bool:
        """Whether the fields are all text, as CSV knows nothing else."""
        return bool(self.separator)


def read_rows(path: Path, columns: Collection[str] = ()) -> Iterator[Row]:
    """`columns` are the names that the job looks for, which tell a CSV file's header from a title above it."""
    format = format_of(path, READABLE)
    try:
        if not path.is_file():
            raise InvalidInput(f"There is no file {path}. Check the path, which starts from {Path.cwd()}.")
        if format == "csv":
            yield from _csv_rows(path, columns)
        elif format == "parquet":
            yield from _parquet_rows(path)
        else:
            yield from _json_file_rows(path, format == "jsonl")
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror or error}. Check the file.") from None


def read_document(path: Path, name: str) -> Row:
    """A whole text file as one row."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_VALUE_BYTES + 1)
    except OSError as error:
        return Row(name, {"id": name}, f"Cannot read it: {error.strerror or error}. Check the file.")
    if len(text) > MAX_VALUE_BYTES:
        return Row(name, {"id": name}, f"This is over {MAX_VALUE_BYTES >> 20} MB. Split or remove it.")
    return Row(name, {"id": name, "input": text}, _NOT_UTF8 if _UNDECODED.search(text) else "")


def _lines(path: Path, newline: str | None) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline=newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_VALUE_BYTES + 1), ""), 1):
            if len(line) > MAX_VALUE_BYTES:
                raise InvalidInput(f"Line {number} of {path} is over {MAX_VALUE_BYTES >> 20} MB. Split or remove it.")
            if number == 1 and "\x00" in line:
                raise InvalidInput(f"{path} is not UTF-8 text. Save it as UTF-8.")
            yield line


def _json_file_rows(path: Path, named_lines: bool) -> Iterator[Row]:
    """An array is read an item at a time. Either kind of JSON is often saved under the other's name."""
    import ijson

    with path.open("rb") as file:
        start = file.read(4096)
        is_array = re.match(rb"\s*\[\s*[{\]]" if named_lines else rb"\s*\[", start.removeprefix(codecs.BOM_UTF8))
        if not start or (named_lines and not is_array):
            yield from _json_rows(path)
            return
        file.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
        number = 0
        try:
            for number, item in enumerate(ijson.items(file, "item" if is_array else "", multiple_values=True), 1):
                if isinstance(item, dict):
                    yield Row(f"Item {number}", _with_floats(item))
                else:
                    yield Row(f"Item {number}", problem='This is not an object. Write one such as {"input": "..."}.')
        except (ijson.JSONError, ValueError, ArithmeticError, RecursionError) as error:
            reason = str(error).partition("\n")[0]
            raise InvalidInput(
                f"Item {number + 1} of {path} is not JSON ({reason}). Fix it there, and save the file as UTF-8."
            ) from None


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_floats(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_floats(each) for each in value]
    return exact(value) if isinstance(value, Decimal) else value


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
        value = exact_json(text)
    except ValueError as error:
        return Row(place, problem=f"This is not JSON ({str(error).replace('line 1 ', '')}). {mend}")
    return Row(place, value) if isinstance(value, dict) else Row(place, problem=f"This is not an object. {mend}")


def _csv_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_VALUE_BYTES)
    lines = _lines(path, "")
    skipped, first = next(((count, line) for count, line in enumerate(lines) if line.strip(",; \t\r\n")), (0, ""))
    if declared := re.fullmatch(r"sep=([,;\t|])\s*", first):
        skipped, first = skipped + 1, next(lines, "")
    usual = declared[1] if declared else "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    top = [first, *islice(lines, HEADER_LINES)]
    above, delimiter = _header_among(top, usual, {name.lower() for name in columns})
    skipped, lines = skipped + above, chain(top[above:], lines)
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


def _header_among(lines: list[str], separators: str, columns: set[str]) -> tuple[int, str]:
    """The position and separator of the first line that names any of the columns, or else of the first line."""
    delimiters = [max(separators, key=re.sub('"[^"]*"', "", line).count) for line in lines]
    quotes = 0
    for position, (line, delimiter) in enumerate(zip(lines, delimiters, strict=True)):
        cells = {cell.strip(' "\t\r\n').lower() for cell in line.split(delimiter)}
        if quotes % 2 == 0 and cells & columns and not re.match(r"#+ *\w", line):
            return position, delimiter
        quotes += line.count('"')
    return 0, delimiters[0]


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
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            size = min(PARQUET_BATCH_ROWS, PARQUET_BATCH_BYTES // (row_bytes + 1) + 1)
            batches = file.iter_batches(size, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, fields in enumerate(rows, 1):
                yield Row(f"Row {number}", fields)
    except (pyarrow.ArrowException, ValueError, OverflowError, KeyError) as error:
        raise InvalidInput(f"{path} cannot be read as Parquet ({error}). Export it again.") from None

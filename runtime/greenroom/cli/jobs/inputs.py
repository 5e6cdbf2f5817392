"""From a row's fields to its key and its run's input."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from string import Formatter
from typing import Any
from uuid import UUID

from pydantic import PydanticUserError
from pydantic_core import from_json, to_json

from greenroom.cli.parsing import input_for
from greenroom.compose.runnable import Runnable
from greenroom.jobs.readers import Row
from greenroom.schema.errors import GreenroomError, InvalidInput

_ONE_GROUP = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")
_SHORT_NUMBER = re.compile(r"\s*\d{1,8}(\.\d*)?\s*")


class Inputs:
    def __init__(self, root: Runnable[Any, Any], template: str | None) -> None:
        self._root = root
        self._template = None if template is None else _parse(template)

    def of(self, row: Row) -> Any:
        if row.problem:
            raise InvalidInput(row.problem)
        if self._template is not None:
            return "".join(text + (_text(row, name) if name else "") for text, name in self._template)
        if self._takes_whole(row):
            return self._typed(row)
        value = _required(row, "input", "Add one, or build the input with --template.")
        if isinstance(value, str) and not value.strip():
            raise InvalidInput("The input is empty. Fill it in, or remove the row.")
        return input_for(self._root, value) if isinstance(value, str) else value

    def unused(self, row: Row) -> list[str]:
        """The fields that the root's type has no place for. One may be a misspelling of an optional field."""
        if self._template is not None or not self._takes_whole(row) or not (wanted := self._properties):
            return []
        used = {_name_in(row, name) for name in (*wanted, "id")}
        return [name for name in row.fields if name not in used]

    def check(self, row: Row) -> None:
        self._root.request_codec.dump(self.of(row))

    def _takes_whole(self, row: Row) -> bool:
        return self._properties is not None and ("input" in self._properties or _name_in(row, "input") is None)

    @cached_property
    def _properties(self) -> dict[str, Any] | None:
        """The fields of the root's input type, if that is an object."""
        if self._root.kind == "agent":
            return None
        try:
            schema = self._root.request_codec.schema
        except PydanticUserError:
            return None
        if "$ref" in schema:
            schema = schema["$defs"][schema["$ref"].rpartition("/")[2]]
        return dict(schema.get("properties", {})) if schema.get("type") == "object" else None

    def _typed(self, row: Row) -> dict[str, Any]:
        if not self._properties:
            return row.fields
        if row.untyped and not any(_name_in(row, name) for name in (*self._properties, "id")):
            raise InvalidInput(f"No field is one of {', '.join(self._properties)} {_what_is_there(row)}")
        given = {}
        for name, schema in self._properties.items():
            if (column := _name_in(row, name)) is None:
                continue
            value = row.fields[column]
            types = {each.get("type") for each in schema.get("anyOf", [schema])}
            # Spreadsheets separate with semicolons where the decimal mark is a comma, and a point groups digits.
            if row.separator == ";" and types & {"number", "integer"} and _ONE_GROUP.fullmatch(value):
                raise InvalidInput(
                    f"In {column!r}, the point of {value.strip()} may mark thousands or decimals. "
                    "Remove it for thousands, or add a 0 at the end for decimals."
                )
            # Pydantic would count 20300115, or a spreadsheet's number of days, as seconds since 1970.
            formats = {each.get("format") for each in schema.get("anyOf", [schema]) if each.get("type") != "null"}
            if row.untyped and formats == {"date-time"} and _SHORT_NUMBER.fullmatch(value):
                raise InvalidInput(f"In {column!r}, {value.strip()} is no date. Write one such as 2030-01-15T09:30.")
            if row.untyped and not value.strip() and types != {"string"}:
                if "null" not in types or "default" in schema:
                    continue
                value = None
            elif row.untyped and "string" not in types and value.startswith(("[", "{")):
                with suppress(ValueError):
                    value = from_json(value)
            given[name] = value
        return given


@dataclass(frozen=True, slots=True)
class Survey:
    """What one pass over the file tells before any run is paid for."""

    rows: int
    has_ids: bool
    unused: list[str]

    @classmethod
    def of(cls, rows: Iterable[Row], inputs: Inputs) -> "Survey":
        count, has_ids, complaint, usable = 0, False, "", None
        for row in rows:
            count, has_ids = count + 1, has_ids or _id_in(row) is not None
            if usable is None:
                try:
                    inputs.check(row)
                    usable = row
                except GreenroomError as error:
                    complaint = complaint or f"{row.place}: {error}"
        if not count:
            raise InvalidInput("The input has no rows. Check the file; in CSV, the first line names the columns.")
        if usable is None:
            raise InvalidInput(f"No row can be run. {complaint}")
        return cls(count, has_ids, inputs.unused(usable))

    def stand_in(self, number: int) -> str:
        """The key of a row with no id. Among ids, a bare number could be taken for another row's."""
        return f"row-{number}" if self.has_ids else str(number)

    def key(self, row: Row, number: int) -> str:
        if (given := _id_in(row)) is None:
            return self.stand_in(number)
        if isinstance(given, bool) or not isinstance(given, str | int | UUID):
            raise InvalidInput(f"An id is text or a whole number, not a {type(given).__name__}. Change it.")
        return str(given)


def _id_in(row: Row) -> Any:
    value = row.fields.get(_name_in(row, "id") or "id")
    if isinstance(value, float):
        # pandas stores whole numbers as floats once one is missing.
        return None if value != value else int(value) if value.is_integer() and abs(value) < 2**53 else value
    return (value.strip() or None) if isinstance(value, str) else value


def _name_in(row: Row, name: str) -> str | None:
    return name if name in row.fields else next((each for each in row.fields if each.lower() == name.lower()), None)


def _required(row: Row, name: str, mend: str) -> Any:
    if (found := _name_in(row, name)) is None:
        raise InvalidInput(f"There is no field {name!r} {_what_is_there(row)} {mend}")
    if row.fields[found] is None:
        raise InvalidInput(f"The field {name!r} is null. Fill it in, or remove the row.")
    return row.fields[found]


def _what_is_there(row: Row) -> str:
    present = ", ".join(repr(each[:60]) for each in list(row.fields)[:20]) or "none"
    return f"(the fields are {present})." + (" A CSV file's first line names its columns." if row.untyped else "")


def _text(row: Row, name: str) -> str:
    value = _required(row, name, "Add it, or correct --template.")
    if isinstance(value, bytes):
        raise InvalidInput(f"The field {name!r} holds bytes. Store it as text.")
    if isinstance(value, dict | list | bool):
        return to_json(value, bytes_mode="base64").decode()
    return str(value)


def _parse(template: str) -> list[tuple[str, str | None]]:
    """Names are looked up as they are written, so a template reaches no attribute and no index."""
    mend = "Write a field as {name}, and a literal brace twice."
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise InvalidInput(f"--template cannot be read ({error}). {mend}") from None
    if any(name == "" or form or conversion for _, name, form, conversion in parts):
        raise InvalidInput(f"--template has braces that hold something other than a name. {mend}")
    if not any(name for _, name, _, _ in parts):
        raise InvalidInput(f"--template names no field, so every row would get the same input. {mend}")
    return [(text, name) for text, name, _, _ in parts]

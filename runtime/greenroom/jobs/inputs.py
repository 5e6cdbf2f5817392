"""From a row's fields to its key and its run's input."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from string import Formatter
from typing import Any, get_args, get_type_hints
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import to_json

from greenroom.compose.runnable import Runnable
from greenroom.core.codec import explain
from greenroom.jobs.cells import date_in, exact_json, number_in
from greenroom.jobs.readers import Row
from greenroom.schema.errors import Failure, InvalidInput
from greenroom.schema.messages import Message, Text


def input_for(root: Runnable[Any, Any], text: str) -> Any:
    """An agent takes the text. A typed root takes JSON, or the text if that is what fits."""
    codec = root.request_codec
    if root.kind == "agent" or codec.annotation is str:
        return text
    try:
        return codec.adapter.validate_json(text, extra="forbid")
    except ValidationError as error:
        with suppress(ValidationError):
            return codec.load(text)
        raise InvalidInput(f"{root.name!r} takes JSON that fits {codec.name}: {explain(error)}") from None


class Inputs:
    """The rule that makes a run's input from a row's fields. `to_input` takes its place, if it is given."""

    def __init__(
        self, root: Runnable[Any, Any], template: str | None, to_input: Callable[[Any], Any] | None = None
    ) -> None:
        if template is not None and to_input:
            raise InvalidInput("Give either template or to_input.")
        self._root, self._to_input = root, to_input
        self._template = None if template is None else _parse(template)

    @property
    def columns(self) -> list[str]:
        """The names of the fields that are known to be wanted."""
        if self._template is not None:
            return [name for _, name in self._template if name]
        return [] if self._to_input else ["id", "input", *(self._properties or ())]

    def of(self, row: Any) -> Any:
        if not isinstance(row, Row):
            if self._template is None:
                return self._to_input(row) if self._to_input else row
            row = Row("", dict(fields_of(row)))
        if row.problem:
            raise InvalidInput(row.problem)
        if self._to_input:
            return self._to_input(row.fields)
        if self._template is not None:
            return "".join(text + (_text(row, name) if name else "") for text, name in self._template)
        if self._takes_whole(row):
            return self._typed(row)
        value = _required(row, "input", "Add one, or build the input with --template.")
        if isinstance(value, str) and not value.strip():
            raise InvalidInput("The input is empty. Fill it in, or remove the row.")
        if self._root.kind == "agent" and isinstance(value, list) and value:
            return [_message(each) for each in value]
        return input_for(self._root, value) if isinstance(value, str) else value

    def unused(self, row: Row) -> list[str]:
        """The fields that the root's type has no place for. One may be a misspelling of an optional field."""
        if self._template is not None or not self._takes_whole(row) or not (wanted := self._properties):
            return []
        used = {row.name_of(name) for name in (*wanted, "id")}
        return [name for name in row.fields if name not in used]

    def check(self, row: Row) -> None:
        self._root.request_codec.dump(self.of(row))

    def _takes_whole(self, row: Row) -> bool:
        return self._properties is not None and ("input" in self._properties or row.name_of("input") is None)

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

    @cached_property
    def _text_fields(self) -> set[str]:
        """Those such as `str | float`, which take any text, though their schema is that of a Decimal."""
        try:
            hints = get_type_hints(self._root.request_codec.annotation)
        except (NameError, TypeError):
            return set()
        return {name for name, hint in hints.items() if str in get_args(hint)}

    def _typed(self, row: Row) -> dict[str, Any]:
        if not self._properties:
            return row.fields
        if row.untyped and not any(row.name_of(name) for name in (*self._properties, "id")):
            raise InvalidInput(f"No field is one of {', '.join(self._properties)} {_what_is_there(row)}")
        given = {}
        for name, schema in self._properties.items():
            if (column := row.name_of(name)) is None:
                continue
            value = row.fields[column]
            types = {each.get("type") for each in schema.get("anyOf", [schema])}
            formats = {each.get("format") for each in schema.get("anyOf", [schema]) if each.get("type") != "null"}
            if isinstance(value, str) and value.strip():
                if row.untyped and types & {"number", "integer"} and name not in self._text_fields:
                    value = number_in(column, value, row.separator)
                elif formats and formats <= {"date", "date-time"}:
                    value = date_in(column, value)
            if row.untyped and not value.strip() and types != {"string"}:
                if "null" not in types or "default" in schema:
                    continue
                value = None
            elif row.untyped and "string" not in types and value.startswith(("[", "{")):
                with suppress(ValueError):
                    value = exact_json(value)
            given[name] = value
        return given


@dataclass(frozen=True, slots=True)
class Survey:
    """What one pass over the file tells before any run is paid for."""

    rows: int
    has_ids: bool
    unused: list[str]
    # The names of all fields, in lower case.
    names: set[str]

    @classmethod
    def of(cls, rows: Iterable[Row], inputs: Inputs) -> "Survey":
        count, has_ids, complaint, usable = 0, False, "", None
        names: set[str] = set()
        for row in rows:
            names.update(map(str.lower, row.fields))
            count, has_ids = count + 1, has_ids or id_in(row) is not None
            if usable is None:
                try:
                    inputs.check(row)
                    usable = row
                except Exception as error:
                    complaint = complaint or f"{row.place}: {Failure.of(error).message}"
        if not count:
            raise InvalidInput("The input has no rows. Check the file; in CSV, the first line names the columns.")
        if usable is None:
            raise InvalidInput(f"No row can be run. {complaint}")
        return cls(count, has_ids, inputs.unused(usable), names)

    def require(self, columns: Iterable[str]) -> None:
        if missing := [name for name in columns if name.lower() not in self.names]:
            raise InvalidInput(f"No row has the field {missing[0]!r}. Choose among {', '.join(sorted(self.names))}.")


def keyed(row: Row, number: int, has_ids: bool) -> Row:
    """The row with its key: its id, or else its number. Among ids, a bare number could be taken for another row's."""
    stand_in, given = f"row-{number}" if has_ids else str(number), id_in(row)
    if isinstance(given, bool) or not isinstance(given, str | int | UUID | None):
        problem = f"An id is text or a whole number, not a {type(given).__name__}. Change it."
        return replace(row, key=stand_in, problem=problem)
    return replace(row, key=stand_in if given is None else str(given))


def fields_of(row: Any) -> Mapping[str, Any]:
    """The columns of any row. One that is a single value has none."""
    if isinstance(row, Row):
        return row.fields
    if isinstance(row, BaseModel):
        return dict(row)
    if is_dataclass(row):
        return {name: getattr(row, name) for name in row.__dataclass_fields__}
    return row if isinstance(row, Mapping) else {}


def _message(given: Any) -> Message:
    match given:
        case Message():
            return given
        case {"role": "system" | "user" | "assistant" as role, "content": str(text)} if not given.get("tool_calls"):
            return Message(role, (Text(text),))
    raise InvalidInput('A message has the role system, user or assistant, and text: {"role": "user", "content": "Hi"}.')


def id_in(row: Row) -> Any:
    value = row.fields.get(row.name_of("id") or "id")
    if isinstance(value, float):
        # pandas stores whole numbers as floats once one is missing.
        return None if value != value else int(value) if value.is_integer() and abs(value) < 2**53 else value
    return (value.strip() or None) if isinstance(value, str) else value


def _required(row: Row, name: str, mend: str) -> Any:
    if (found := row.name_of(name)) is None:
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

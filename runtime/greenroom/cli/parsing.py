"""What was typed, as values."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from greenroom.agents.middleware.saved_text import read_saved
from greenroom.cli.wording import seconds_in
from greenroom.components.media import media_of
from greenroom.compose.runnable import Runnable
from greenroom.core.codec import MAX_VALUE_BYTES, explain
from greenroom.core.options import violation
from greenroom.schema.errors import DefinitionError, FileError, InvalidInput
from greenroom.schema.messages import Content, Text
from greenroom.schema.usage import Limits

MAX_ATTACHED_BYTES = 8_000_000


def pairs(flag: str, given: Iterable[str] | None, form: str) -> list[tuple[str, str]]:
    split = [each.partition("=") for each in given or ()]
    if not all(key and equals for key, equals, _ in split):
        raise InvalidInput(f"Write {flag} {form}.")
    return [(key, text) for key, _, text in split]


def values_from(given: Iterable[str] | None) -> dict[str, str]:
    return dict(pairs("--value", given, "KEY=TEXT"))


def limits_from(**bounds: Any) -> Limits | None:
    """None if no bound is given, so that a resumed run keeps its own."""
    return None if (limits := Limits(**bounds)) == Limits() else limits


def time_from(flag: str, text: str | None) -> datetime | timedelta | None:
    if text is None:
        return None
    if (seconds := seconds_in(text)) is not None:
        return timedelta(seconds=seconds)
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise InvalidInput(f"{flag} takes a span, such as 30s, 10m, 2h or 7d, or a time: 2027-01-31T09:00.") from None


def piped_text(data: bytes) -> str:
    if len(data) > MAX_VALUE_BYTES:
        raise InvalidInput(f"The input is over {MAX_VALUE_BYTES >> 20} MB. Keep it in a file, and pass its name.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput("The input is not UTF-8 text. Convert it first.") from None


def attachment(name: str) -> Content:
    path = Path(name).expanduser()
    try:
        if not path.is_file() or path.stat().st_size > MAX_ATTACHED_BYTES:
            raise FileError(f"It is not a file of at most {MAX_ATTACHED_BYTES:,} bytes.")
        return media_of(path.name, path.read_bytes()) or Text(f"\n\n[Attached: {path.name}]\n{read_saved(path)}")
    except (OSError, FileError, DefinitionError) as error:
        raise InvalidInput(f"{name} cannot be attached as an image, a PDF or text. {error}") from None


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


def value_for(schema: dict[str, Any], text: str) -> Any:
    """JSON, unless the schema wants text: 007 may be a name, and 7 a number."""
    if schema.get("type") == "string":
        return text
    try:
        value = from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        return text
    return text if violation(schema, value) and not violation(schema, text) else value


def edited_arguments(text: str) -> dict[str, Any]:
    arguments = value_for({}, text)
    if not isinstance(arguments, dict):
        raise InvalidInput('Give all the arguments as one JSON object, such as {"amount": 5}.')
    return arguments

"""Reading a text file however an editor saved it."""

import codecs
from pathlib import Path

from greenroom.schema.errors import DefinitionError

MAX_FILE_BYTES = 1_000_000


def read_saved(path: Path) -> str:
    """UTF-8, UTF-16 with a byte order mark, or Windows-1252, with any line ending."""
    try:
        if not path.is_file():
            raise DefinitionError(f"There is no file at {path}.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DefinitionError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too long for a prompt. Split it.")
        data = path.read_bytes()
    except OSError as error:
        raise DefinitionError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise DefinitionError(f"{path} is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")

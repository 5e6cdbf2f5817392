"""Which format a file's name promises."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from greenroom.core.extras import install_advice
from greenroom.schema.errors import InvalidInput

Format = Literal["jsonl", "json", "csv", "parquet"]
WRITABLE: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".parquet": "parquet"}
READABLE: dict[str, Format] = WRITABLE | {".json": "json", ".tsv": "csv"}


def format_of(path: Path, known: dict[str, Format]) -> Format:
    if (found := known.get(path.suffix.lower())) is None:
        raise InvalidInput(f"The format of {path} is not known. Use a file whose name ends in {', '.join(known)}.")
    if found == "parquet" and find_spec("pyarrow") is None:
        raise InvalidInput(f"Parquet needs pyarrow. {install_advice('parquet')}")
    return found

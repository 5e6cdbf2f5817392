"""Settings from the environment and from `.env`: `--max-body` is also GREENROOM_MAX_BODY."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from pathlib import Path

from dotenv import load_dotenv
from typer.core import TyperGroup, TyperOption

from greenroom.schema.errors import InvalidInput

DOTENV = Path(".env")
# The options of these commands decide or delete, which a variable left in a shell must never do.
_DECIDING = ("answer", "resume", "cancel", "prune", "files")
_WHERE = ("--store", "--host", "--address", "--tenant")
# GREENROOM_PORT is the Runner actor's.
_RENAMED = {"--port": "--http-port"}
_from_dotenv: set[str] = set()


def read_environment(commands: TyperGroup) -> None:
    for name, command in commands.commands.items():
        for option in command.params:
            flag = option.opts[0]
            if isinstance(option, TyperOption) and (flag in _WHERE or name not in _DECIDING):
                option.envvar = "GREENROOM_" + _RENAMED.get(flag, flag).lstrip("-").replace("-", "_").upper()
                option.show_envvar = False


@contextmanager
def dotenv_loaded() -> Iterator[None]:
    """Add the variables of the current folder's `.env` for the length of a block. Those already set win."""
    text, before = _read_dotenv(), set(os.environ)
    try:
        try:
            load_dotenv(stream=StringIO(text, newline=None))
        except (ValueError, OSError):
            raise InvalidInput(f"{DOTENV} is not lines of NAME=value. Fix it, and save it as UTF-8.") from None
        finally:
            _from_dotenv.update(os.environ.keys() - before)
        yield
    finally:
        while _from_dotenv:
            os.environ.pop(_from_dotenv.pop(), None)


def real_environment() -> dict[str, str]:
    """For a process that is to read `.env` afresh."""
    return {name: value for name, value in os.environ.items() if name not in _from_dotenv}


def _read_dotenv() -> str:
    try:
        data = DOTENV.read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        # Some people give a virtual environment this name.
        return ""
    except OSError as error:
        raise InvalidInput(f"Cannot read {DOTENV}: {error.strerror}. Check its permissions.") from None
    # Windows PowerShell's `>` writes UTF-16.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    return data.decode("utf-8-sig", "surrogateescape")

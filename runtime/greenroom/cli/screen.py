"""Where output goes: a command's result to stdout, and progress, prompts and errors to stderr."""

import errno
import json
import sys
from io import TextIOWrapper
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from greenroom.cli.wording import as_data, one_line

STATUS_STYLES = {
    "queued": "dim",
    "running": "cyan",
    "paused": "yellow",
    "waiting": "cyan",
    "completed": "green",
    "failed": "red",
    "cancelled": "magenta",
}


class _Console(Console):
    def __init__(self, file: TextIO) -> None:
        if isinstance(file, TextIOWrapper):
            file.reconfigure(errors="backslashreplace")
        # Lines are left to the terminal to wrap, so that a command can be copied whole.
        super().__init__(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "The reader has gone")


class Screen:
    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self.results, self.notes = _Console(sys.stdout), _Console(sys.stderr)
        self.animated = sys.stderr.isatty() and self.notes.is_interactive and not as_json
        self.attended = bool(sys.stdin and sys.stdin.isatty()) and sys.stderr.isatty() and not as_json

    def write(self, text: str) -> None:
        """Text that is already harmless, with its tabs and spaces as they are."""
        print(text, file=self.results.file, flush=True)

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(as_data(value)))

    def note(self, text: str) -> None:
        self.notes.print(Text(one_line(text), "dim"))

    def error(self, message: str) -> None:
        self.notes.print(Text.assemble(("error: ", "bold red"), one_line(message)))

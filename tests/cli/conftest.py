import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from greenroom.cli import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Cli:
    """The command line, in this process and on the local host."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        return Outcome(main(arguments), *self._capsys.readouterr())

    def target(self, name):
        return f"{Path(__file__).with_name('cli_program.py')}:{name}"

    def run(self, name, *arguments):
        return self("run", "--host", "local", self.target(name), *arguments)

    def resume(self, name, *arguments):
        return self("resume", "--host", "local", self.target(name), *arguments)

    def paste(self, command):
        words = shlex.split(command)
        return self(*words[words.index("resume") :])


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "RAY_ADDRESS", "FORCE_COLOR", "TTY_")):
            monkeypatch.delenv(name)


@pytest.fixture
def cli(capsys):
    return Cli(capsys)

"""A terminal at which to type the manual's commands."""

import re
from contextlib import suppress

import pexpect
import psutil

ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")
ID = re.compile(r"\b[0-9a-f]{12,}\b")


class Shell:
    def __init__(self, folder, environment):
        self.folder, self.environment = folder, environment
        self._started = []

    def start(self, script):
        """Leave a script running until the test ends."""
        assert not re.search(r"\bray\s+stop\b", script), "That ends every Ray on the machine."
        options = {"cwd": self.folder, "env": self.environment, "dimensions": (50, 200), "timeout": 120}
        terminal = pexpect.spawn("bash", ["-euo", "pipefail", "-c", script], encoding="utf-8", **options)
        self._started.append(terminal)
        return terminal

    def run(self, script, exit_code=0):
        return finish(self.start(script), exit_code)

    def export(self, script):
        """Keep the variables that a script sets, for later ones."""
        self.run(f"{script}\nenv -0 > .exported")
        variables = (self.folder / ".exported").read_text().split("\0")[:-1]
        self.environment = dict(each.split("=", 1) for each in variables)

    def close(self):
        for terminal in reversed(self._started):
            if terminal.isalive():
                for process in psutil.Process(terminal.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            terminal.close(force=True)


def finish(terminal, exit_code=0):
    """Wait for a script to end, and give what it printed."""
    output = ESCAPE.sub("", terminal.read()).replace("\r\n", "\n")
    assert terminal.wait() == exit_code, output
    return output


def transcript(block):
    """Each command of a console block, with the lines shown after it."""
    for entry in re.split(r"^\$ ", block.text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        yield command, shown


def assert_shows(output, shown):
    """Ids differ from run to run, and `...` stands for lines left out."""
    printed = [line.rstrip() for line in ID.sub("ID", output).splitlines()]
    assert not [line for line in shown if line != "..." and ID.sub("ID", line) not in printed], output

"""What really happened, in a file that Greenroom knows nothing about."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal[
    "admitted",  # the run may be started
    "began",  # a model call or tool was entered; `detail` is the pid of its driver
    "effect",  # a tool acted; `detail` is its idempotency key
    "approved",
    "unknown",  # the operator was asked about an unknown outcome; `detail` is the interrupt's id
    "completed",  # `detail` is the run's output
    "error",  # the caller got an exception, or a run that failed
    "frozen",  # `detail` holds the pids
    "thawed",
]


class Entry(NamedTuple):
    """`subject` is a run's id, or that id, a slash and one of the run's items."""

    kind: Kind
    subject: str
    step: str
    detail: str
    pid: int
    at: float


@dataclass(frozen=True)
class Ledger:
    path: Path

    def write(self, kind: Kind, subject: str, step: str = "", detail: str = "") -> None:
        # One appending write is atomic, so no lock is held by a process that is then frozen.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(Entry(kind, subject, step, detail, os.getpid(), time.time())).encode() + b"\n")


@dataclass
class Reader:
    """Follows a ledger as it grows."""

    ledger: Ledger
    _offset: int = 0
    _entries: dict[Kind, list[Entry]] = field(default_factory=dict)

    def entries(self, kind: Kind) -> list[Entry]:
        with self.ledger.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                entry = Entry(*json.loads(line))
                self._entries.setdefault(entry.kind, []).append(entry)
        return self._entries.get(kind, [])

    def about(self, kind: Kind, subject: str, step: str) -> list[Entry]:
        return [entry for entry in self.entries(kind) if entry.subject == subject and entry.step == step]

    def unfinished(self) -> set[str]:
        return {each.subject for each in self.entries("admitted")} - {
            each.subject for each in self.entries("completed")
        }

"""What a kind of sandbox provides. Recording, rebuilding and the tools are the same for every kind."""

import stat
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Literal, Protocol, Self

from greenroom.core.codec import pack, unpack
from greenroom.schema.errors import DefinitionError
from greenroom.workspace.table import Entry

HOME = "/workspace"
MAX_FOLDER_BYTES = 512 << 20
# These hold keys, whether or not the project has thought to ignore them.
KEY_FILES = (".env", ".env.*", "!.env.example")
Language = Literal["shell", "python"]


class BoxLost(Exception):
    """The box has ended, or could not start."""


@dataclass(frozen=True)
class Archive:
    """A folder's content, in the form that travels to other nodes."""

    digest: str
    packed: bytes

    @classmethod
    def of(cls, files: Mapping[str, tuple[int, bytes]]) -> Self:
        packed = pack([[path, *files[path]] for path in sorted(files)], limit=None)
        return cls(blake2b(packed, digest_size=16).hexdigest(), zlib.compress(packed, 1))

    @classmethod
    def of_folder(cls, folder: Path, exclude: Sequence[str]) -> Self:
        from pathspec import GitIgnoreSpec

        from greenroom.sandbox.supervisor import load, mode_of, walk

        is_excluded = GitIgnoreSpec.from_lines(exclude, backend="simple").match_file
        found = {
            path: status
            for path, status in walk(str(folder), lambda inner: not is_excluded(f"{inner}/"))
            if mode_of(status) and not is_excluded(path + "/" * stat.S_ISDIR(status.st_mode))
        }
        if sum(each.st_size for each in found.values() if stat.S_ISREG(each.st_mode)) > MAX_FOLDER_BYTES:
            raise DefinitionError(
                f"{folder} holds over {MAX_FOLDER_BYTES >> 20} MB, too much to copy into a sandbox. "
                "Name its large parts in exclude=, and give those that commands need as mounts=."
            )
        try:
            return cls.of({path: load(f"{folder}/{path}") for path in found})
        except OSError as error:
            raise DefinitionError(f"Cannot read {error.filename}: {error.strerror}. Name it in exclude=.") from None

    def files(self) -> list[tuple[str, int, bytes]]:
        """Each path, with its mode and content. A folder comes before what it holds."""
        return [(path, mode, data) for path, mode, data in unpack(zlib.decompress(self.packed))]


@dataclass(frozen=True)
class BoxSpec:
    """What a box holds and may use. `folder` is at HOME, and `included` and `mounts` are read-only, by their path."""

    folder: Archive
    included: Mapping[str, Archive]
    mounts: Mapping[str, str]
    env: Mapping[str, str]
    network: bool
    # max_output, memory and disk in bytes, and processes.
    limits: Mapping[str, int]


@dataclass(frozen=True)
class Report:
    """How a command stands. `code` is None while it runs, and `limit` names what it was killed for."""

    code: int | None
    output: str
    limit: str
    # A script that restores its shell's folder and variables.
    state: str


class Box(Protocol):
    """One running sandbox. It gets one call at a time, and raises OSError for a file's error, else BoxLost."""

    async def start(self, name: str, language: Language, source: str, state: str) -> None: ...

    async def wait(self, name: str, seconds: float, stop: bool) -> Report:
        """Give the output since the last report. With `stop`, a command that outlasts the wait is killed."""

    async def running(self) -> Sequence[str]:
        """The commands whose end has not been reported."""

    async def changes(self, max_bytes: int) -> dict[str, Entry] | None:
        """At least what has changed below HOME since the last call, or None if that is too much."""

    async def put(self, entries: Mapping[str, Entry | None]) -> None:
        """None gives a path what the folder has there."""

    async def read(self, path: str, max_bytes: int) -> bytes: ...

    async def write(self, path: str, data: bytes) -> None: ...

    async def names(self, path: str, skipped: Sequence[str] | None) -> list[str]:
        """What is directly in a folder or, with `skipped`, all files below it but outside folders of those names."""

    async def close(self) -> None: ...


class Backend(Protocol):
    """A way to make boxes. It is pickled, and used on the node where the agent runs."""

    async def open(self, spec: BoxSpec) -> Box: ...

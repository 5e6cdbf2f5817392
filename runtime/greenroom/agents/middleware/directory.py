"""A real directory, with the workspace's operations. Nothing outside its root is read or changed."""

import codecs
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import file_digest, sha256
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from greenroom.agents.middleware.ignore_rules import IgnoreRules
from greenroom.components.media import media_of
from greenroom.core.functions import call_anywhere
from greenroom.schema.errors import FileError, FileMissing
from greenroom.schema.messages import File, Image
from greenroom.workspace.table import MAX_FILE_CHARS, checked_text, clean_path, edited

T = TypeVar("T")
MAX_WALKED = 100_000
UNWALKED = frozenset({".git", ".greenroom", ".venv", "__pycache__", "node_modules"})
# Git runs the hooks and commands that its folder names, and the other holds the default store.
_PROTECTED = frozenset({".git", ".greenroom"})
_DRAFT = ".greenroom-draft"
_BOMS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class Directory:
    def __init__(self, root: Path) -> None:
        self.root = root

    def relative(self, path: str) -> str:
        """An absolute path means what it says here, except that "/" is the root."""
        if path.startswith("/") and path != "/":
            if not Path(path).is_relative_to(self.root):
                raise FileError(f"{path!r} is outside the workspace. Use a relative path.")
            path = str(Path(path).relative_to(self.root))
        return clean_path(path)

    async def read(self, path: str) -> str:
        return await self._at(path, lambda file: decode(_bytes_of(file))[0])

    async def view(self, path: str) -> tuple[str | Image | File, str]:
        """What a model can be shown of a file, and the file's version."""

        def view(file: Path) -> tuple[str | Image | File, str]:
            data = _bytes_of(file)
            return media_of(file.name, data) or decode(data)[0], version_of(data)

        return await self._at(path, view)

    async def write(self, path: str, text: str, seen: str | None = None) -> str:
        """Returns the new version. A file that is no longer at the version `seen` is left as it is."""

        def write(file: Path) -> str:
            self._require_changeable(file)
            data = encode(checked_text(text), "utf-8")
            if file.exists() and not file.is_file():
                raise FileError("It is not a file. Name a file.")
            file.parent.mkdir(parents=True, exist_ok=True)
            with _locked(file.parent):
                if seen and file.exists():
                    require_unchanged(_version_on_disk(file), seen, data)
                _replace(file, data)
            return version_of(data)

        return await self._at(path, write)

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> tuple[str, str]:
        """Returns the file's versions before and after."""

        def edit(file: Path) -> tuple[str, str]:
            self._require_changeable(file)
            with _locked(file.parent):
                text, encoding = decode(before := _bytes_of(file))
                _replace(file, after := encode(edited(text, old, new, replace_all), encoding))
            return version_of(before), version_of(after)

        return await self._at(path, edit)

    async def entries(self, path: str) -> list[str]:
        """What is directly in a folder. A folder's name ends with a slash."""
        return await self._at(path, lambda folder: sorted(e.name + "/" * e.is_dir() for e in self._inside(folder)))

    async def walk(self, path: str) -> list[str]:
        """The files at or below a path."""
        return await self._at(path, lambda start: [path] if start.is_file() else self.files_below(start, path))

    def files_below(self, start: Path, path: str = "") -> list[str]:
        """Those that are not ignored, with `path` standing for `start`. Links to folders are not followed."""
        found, folders = [], [(start, f"{path}/" if path else "", IgnoreRules.above(start, self.root))]
        for folder, prefix, outer in folders:
            rules = outer.inside(folder)
            for entry in self._inside(folder):
                if rules.ignores(Path(entry), entry.is_dir(follow_symlinks=False)):
                    continue
                if entry.is_file():
                    found.append(prefix + entry.name)
                elif entry.is_dir(follow_symlinks=False) and _is_walked(entry):
                    folders.append((Path(entry), f"{prefix}{entry.name}/", rules))
            if len(found) + len(folders) > MAX_WALKED:
                raise FileError(f"It holds over {MAX_WALKED:,} files. Search a folder inside it.")
        return sorted(found)

    def _require_changeable(self, file: Path) -> None:
        if protected := _PROTECTED.intersection(part.casefold() for part in file.relative_to(self.root).parts):
            raise FileError(f"These tools change nothing in {min(protected)}. Choose another path.")

    def _inside(self, folder: Path) -> list[os.DirEntry[str]]:
        with os.scandir(folder) as entries:
            named = [entry for entry in entries if entry.name.isprintable() and not entry.name.endswith(_DRAFT)]
        return [each for each in named if not each.is_symlink() or (os.path.exists(each) and self._resolve(each))]

    def _resolve(self, path: os.PathLike[str]) -> Path | None:
        real = Path(os.path.realpath(path))
        # After a loop of links, realpath leaves the rest of the path unresolved.
        return real if real.is_relative_to(self.root) and real == Path(os.path.realpath(real)) else None

    async def _at(self, path: str, work: Callable[[Path], T]) -> T:
        def confined() -> T:
            if (real := self._resolve(self.root / clean_path(path))) is None:
                raise FileError(f"{path!r} leads outside the workspace. Use a path inside it.")
            try:
                return work(real)
            except FileNotFoundError:
                raise FileMissing(f"There is no file {path!r}. List the files to see what exists.") from None
            except (OSError, FileError) as error:
                raise FileError(f"{path!r}: {getattr(error, 'strerror', error)}") from None

        result: T = await call_anywhere(confined)
        return result


def _is_walked(folder: os.DirEntry[str]) -> bool:
    return folder.name not in UNWALKED and os.access(folder, os.R_OK | os.X_OK)


def version_of(data: bytes) -> str:
    return sha256(data).hexdigest()


def require_unchanged(version: str, seen: str, replacement: bytes) -> None:
    # It already has the new version if a crash came after this write.
    if version not in (seen, version_of(replacement)):
        raise FileError("It has changed since you last saw it. Read it again, and then write it with those changes.")


def _version_on_disk(file: Path) -> str:
    with file.open("rb") as opened:
        return file_digest(opened, "sha256").hexdigest()


def _bytes_of(file: Path) -> bytes:
    if file.stat().st_size > MAX_FILE_CHARS or not file.is_file():
        raise FileError(f"It is not a file of at most {MAX_FILE_CHARS:,} bytes.")
    return file.read_bytes()


def decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding. A byte order mark stays in the text, so that an edit keeps it."""
    for encoding in [name for mark, name in _BOMS.items() if data.startswith(mark)] or ["utf-8", "cp1252"]:
        try:
            if "\0" not in (text := data.decode(encoding)):
                return text, encoding
        except UnicodeDecodeError:
            continue
    raise FileError("It is not a text file.")


def encode(text: str, encoding: str) -> bytes:
    try:
        return text.encode(encoding)
    except UnicodeEncodeError as error:
        raise FileError(f"Its encoding, {encoding}, has no {text[error.start]!a}. Use another character.") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A lock on the folder holds across threads and processes, outlasts a rename, and leaves no file behind."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(file: Path, data: bytes) -> None:
    if file.exists() and not os.access(file, os.W_OK):
        raise FileError("It is read-only.")
    draft = file.with_name(f".{uuid4().hex}{_DRAFT}")
    try:
        with draft.open("xb") as out:
            if file.exists():
                shutil.copymode(file, draft)
            out.write(data)
            out.flush()
            os.fsync(out.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)

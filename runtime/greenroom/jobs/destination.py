"""The output file, which is replaced whole or not at all, and only if this job wrote what is there."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from greenroom.schema.errors import Conflict, InvalidInput


class Destination:
    """A hidden folder beside the output holds a lock, the draft, and a receipt for each version that is the job's."""

    def __init__(self, path: Path, owner: str) -> None:
        self._shown, self._path, self._owner = path, Path(os.path.realpath(path)), owner
        self._folder = self._path.with_name(f".{self._path.name}.greenroom")

    @contextmanager
    def drafted(self) -> Iterator[BinaryIO]:
        """The draft becomes the output if the block ends without an error. Write to it inside `blamed`."""
        draft = self._folder / "draft"
        with ExitStack() as cleanup:
            with self.blamed():
                if not self._folder.exists():
                    self._require_own()
                self._folder.mkdir(exist_ok=True)
                cleanup.enter_context(self._locked())
                self._require_own()
                cleanup.callback(draft.unlink, missing_ok=True)
                cleanup.callback(_discard, file := draft.open("wb"))
                if self._path.exists():
                    shutil.copymode(self._path, draft)
            yield file
            with self.blamed():
                file.flush()
                os.fsync(file.fileno())
                self._publish(draft)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report an OSError as the output's. The block must do nothing else that could raise one."""
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise InvalidInput(f"Cannot write {self._shown}: {reason}. Check its folder, and run again.") from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._folder / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Conflict(f"Another command is writing {self._shown}. Wait for it, or stop it.") from None
            yield

    def _publish(self, draft: Path) -> None:
        self._require_own()
        # The new receipt comes first and the old goes last, so a kill at any point leaves the output with one.
        receipt = self._receipt(draft)
        receipt.touch()
        _sync(self._folder)
        draft.replace(self._path)
        _sync(self._path.parent)
        for old in set(self._folder.glob("wrote-*")) - {receipt}:
            old.unlink()

    def _require_own(self) -> None:
        if self._path.exists() and not (self._path.is_file() and self._receipt(self._path).exists()):
            raise Conflict(
                f"{self._shown} was not written by this job, or has been changed since. "
                "Move it away, or choose another --out."
            )

    def _receipt(self, path: Path) -> Path:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(self._owner.encode()))
        return self._folder / f"wrote-{digest.hexdigest()}"


def _discard(file: BinaryIO) -> None:
    # Closing tries again to write what a full disk has refused.
    with suppress(OSError):
        file.close()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""`ctx.files`: the text files that all agents and tools of a session, or of one run, share."""

import builtins
from collections.abc import Callable
from typing import Any

from greenroom.core.addresses import digest
from greenroom.core.codec import PLAIN
from greenroom.core.frame import Frame
from greenroom.core.journal.records import FileChange
from greenroom.core.steps.calls import DurableCall
from greenroom.core.steps.step import Step
from greenroom.schema.errors import Failure
from greenroom.workspace.service import ChangeFile, ReadFiles
from greenroom.workspace.table import checked_text, clean_path, file_path


class Workspace:
    """A run's files. Each change is atomic, and durable when it returns. A restart does not make it twice."""

    def __init__(self, here: Callable[[], Frame]) -> None:
        self._here = here

    async def read(self, path: str) -> str:
        """Raises FileMissing, which is also a FileNotFoundError."""
        return str(await self._query(file_path(path), listing=False))

    async def list(self, prefix: str = "") -> builtins.list[str]:
        """The sorted paths that start with `prefix`."""
        clean = clean_path(prefix)
        return builtins.list(await self._query(f"{clean}/" if clean and prefix.endswith("/") else clean, listing=True))

    async def write(self, path: str, text: str) -> None:
        change = FileChange("write", file_path(path), self._redacted(text))
        await self._change(change, text=change.text)

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> None:
        """Replace `old`, which must occur exactly once unless `replace_all`, in the file as it is by then."""
        change = FileChange("edit", file_path(path), self._redacted(new), self._redacted(old), bool(replace_all))
        await self._change(change, old=change.old, new=change.text, replace_all=change.replace_all)

    async def delete(self, path: str) -> None:
        await self._change(FileChange("delete", file_path(path)))

    def _redacted(self, text: str) -> str:
        return self._here().env.recorder.redactor.text(checked_text(text))

    async def _query(self, path: str, listing: bool) -> Any:
        frame, calls = self._here(), self._here().scope.calls
        # A function that skips ahead will not come to its earlier changes again.
        made = None if calls.may_skip or frame.address in calls.caught_up else calls.made
        found, is_live = await frame.env.journal.request(ReadFiles(path, listing, frame.address, made))
        if is_live:
            calls.caught_up.add(frame.address)
        return _result(found)

    async def _change(self, change: FileChange, **input: Any) -> None:
        async def work(frame: Frame) -> None:
            _result(await frame.env.journal.request(ChangeFile(frame.address, change)))

        # The service knows a change by its address, so that has the content's digest in it.
        label = f"file:{digest(change.op, change.path, *input.values(), size=8).hex()}"
        call = DurableCall.of(self._here(), f"{change.op} {change.path}", input, label=label)
        await call.perform(Step(call.frame, "decision", PLAIN, work, intent=call.intent))


def _result(reply: Any) -> Any:
    if isinstance(reply, Failure):
        raise reply.exception()
    return reply

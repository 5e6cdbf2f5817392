"""`ctx.files`: the text files that all agents and tools of a session, or of one run, share."""

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any

from greenroom.core.addresses import digest
from greenroom.core.codec import pack, unpack
from greenroom.core.frame import Frame
from greenroom.schema.errors import Failure
from greenroom.workspace.table import Change, checked_text, clean_path, file_path

_TEXTS = ("text", "old", "new")


class Workspace:
    """Each change is atomic, and durable when it returns. A function that restarts does not make it twice."""

    def __init__(self, here: Callable[[], Frame]) -> None:
        self._here = here

    async def read(self, path: str) -> str:
        """Raises FileMissing, which is also a FileNotFoundError."""
        frame, path = self._here(), file_path(path)
        if journal := frame.env.journal:
            return str(_result(await journal.files(_query(frame, "read", path))))
        return frame.env.files.read(path)

    async def list(self, prefix: str = "") -> builtins.list[str]:
        """The sorted paths that start with `prefix`."""
        frame, clean = self._here(), clean_path(prefix)
        prefix = f"{clean}/" if clean and prefix.endswith("/") else clean
        if journal := frame.env.journal:
            return builtins.list(_result(await journal.files(_query(frame, "list", prefix))))
        return frame.env.files.paths(prefix)

    async def write(self, path: str, text: str) -> None:
        await self._change({"op": "write", "path": file_path(path), "text": checked_text(text)})

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> None:
        """Replace `old`, which must occur exactly once unless `replace_all`, in the file as it is by then."""
        texts = {"old": checked_text(old), "new": checked_text(new)}
        await self._change({"op": "edit", "path": file_path(path), **texts, "all": bool(replace_all)})

    async def delete(self, path: str) -> None:
        await self._change({"op": "delete", "path": file_path(path)})

    async def _change(self, change: Change) -> None:
        frame = self._here()
        change = {key: frame.env.redactor.data(part) if key in _TEXTS else part for key, part in change.items()}
        if (journal := frame.env.journal) is None:
            frame.env.files.apply(change)
            return
        # Named by content, so that a restart knows its changes in whatever order it makes them.
        name, made = f"file:{digest(*change.values(), size=8).hex()}", frame.scope.file_changes[frame.address]
        made[name] += 1
        request = pack({"address": f"{frame.address}/{name}#{made[name]}", "change": change}, limit=None)
        _result(await frame.scope.track(partial(journal.files, request)))


def _query(frame: Frame, verb: str, path: str) -> bytes:
    # A function that skips ahead will not come to its earlier changes again.
    made = None if frame.scope.may_skip else frame.scope.file_changes[frame.address].total()
    return pack({"address": frame.address, "made": made, verb: path})


def _result(reply: bytes) -> Any:
    body = unpack(reply)
    if "refused" in body:
        raise Failure(*body["refused"]).exception()
    return body.get("value")

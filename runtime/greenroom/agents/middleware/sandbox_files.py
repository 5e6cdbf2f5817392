"""A sandbox's files, with the operations that the file tools need."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import TypeVar

from greenroom.agents.middleware.directory import UNWALKED, decode, encode, require_unchanged, version_of
from greenroom.agents.middleware.ignore_rules import RULE_FILES, unignored
from greenroom.components.media import media_of
from greenroom.context import Context
from greenroom.core.functions import call_anywhere
from greenroom.sandbox.layer import Outcome
from greenroom.sandbox.protocol import HOME, Box
from greenroom.sandbox.sandbox import Sandbox
from greenroom.schema.errors import FileError, FileMissing
from greenroom.schema.messages import File, Image
from greenroom.workspace.table import MAX_FILE_CHARS, checked_text, clean_path, edited

T = TypeVar("T")


class SandboxFiles:
    """The files as the shell sees them, for one tool call. The operations are those of a Directory."""

    root = PurePosixPath(HOME)

    def __init__(self, sandbox: Sandbox, ctx: Context) -> None:
        self._sandbox, self._ctx, self._is_current = sandbox, ctx, False

    def relative(self, path: str) -> str:
        """An absolute path means what it does to the shell, except that "/" is the workspace."""
        if f"{path}/".startswith(f"{HOME}/"):
            return clean_path(path.removeprefix(HOME))
        return "/" * path.startswith("/") + clean if (clean := clean_path(path)) else ""

    async def read(self, path: str) -> str:
        return decode(await self._look(path, lambda box: box.read(path, MAX_FILE_CHARS)))[0]

    async def view(self, path: str) -> tuple[str | Image | File, str]:
        data = await self._look(path, lambda box: box.read(path, MAX_FILE_CHARS))
        return media_of(PurePosixPath(path).name, data) or decode(data)[0], version_of(data)

    async def entries(self, path: str) -> list[str]:
        return sorted(filter(str.isprintable, await self._look(path, lambda box: box.names(path, None))))

    async def walk(self, path: str) -> list[str]:
        found = sorted(filter(str.isprintable, await self._look(path, lambda box: box.names(path, list(UNWALKED)))))
        if found == [path]:
            return found
        start, rule_files = PurePosixPath(path), {}
        above = {str(folder / name) for folder in (start, *start.parents) for name in RULE_FILES}
        for each in above.union(each for each in found if each.endswith(RULE_FILES)):
            with suppress(FileError):
                rule_files[each] = await self.read(each)
        kept: list[str] = await call_anywhere(unignored, found, path, rule_files)
        return kept

    async def write(self, path: str, text: str, seen: str | None = None) -> str:
        data = encode(checked_text(text), "utf-8")

        async def write(box: Box) -> str:
            if seen:
                with suppress(FileNotFoundError):
                    require_unchanged(version_of(await box.read(path, MAX_FILE_CHARS)), seen, data)
            await box.write(path, data)
            return ""

        await self._change(path, write)
        return version_of(data)

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> tuple[str, str]:
        async def edit(box: Box) -> str:
            text, encoding = decode(before := await box.read(path, MAX_FILE_CHARS))
            await box.write(path, after := encode(edited(text, old, new, replace_all), encoding))
            return f"{version_of(before)} {version_of(after)}"

        before, _, after = (await self._change(path, edit)).partition(" ")
        return before, after

    async def _look(self, path: str, work: Callable[[Box], Awaitable[T]]) -> T:
        update, self._is_current = not self._is_current, True
        with self._sandbox.layer(self._ctx) as layer:
            return await layer.look(self._ctx.frame, lambda box: _explained(path, work(box)), update=update)

    async def _change(self, path: str, work: Callable[[Box], Awaitable[str]]) -> str:
        """What `work` returns is recorded with the change, so a restart gets it too."""

        async def change(box: Box) -> Outcome:
            return Outcome(await _explained(path, work(box)))

        with self._sandbox.layer(self._ctx) as layer:
            outcome = await layer.change(self._ctx.frame, change, repeatable=True)
        if outcome.failed:
            raise FileError(outcome.text.partition("\n")[0])
        return outcome.text


async def _explained(path: str, work: Awaitable[T]) -> T:
    try:
        return await work
    except FileError:
        raise
    except FileNotFoundError:
        raise FileMissing(f"There is no file {path!r}. List the files to see what exists.") from None
    except OSError as error:
        raise FileError(f"{path!r}: {error.strerror}") from None

"""The file tools, over the workspace or a real directory."""

import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from greenroom.agents.middleware import file_views
from greenroom.agents.middleware.base import AgentSetup, Middleware
from greenroom.agents.middleware.directory import Directory
from greenroom.agents.middleware.sandbox_files import SandboxFiles
from greenroom.components.tools.folder import Folder, FolderSource
from greenroom.components.tools.function import FunctionTool
from greenroom.context import Context
from greenroom.core.functions import call_anywhere
from greenroom.core.options import require_whole
from greenroom.core.placement import Placement
from greenroom.core.signals import Halt
from greenroom.sandbox.sandbox import Sandbox, SandboxTool
from greenroom.schema.errors import FileError, FileMissing
from greenroom.schema.messages import Content, Text
from greenroom.workspace.facts import Fact
from greenroom.workspace.files import Workspace
from greenroom.workspace.table import OFFLOADED, clean_path

SEARCH_SECONDS = 20.0
Files = Workspace | Directory | SandboxFiles
Position = Annotated[int, Field(ge=1)]
Pattern = Annotated[str, Field(min_length=1, max_length=file_views.MAX_PATTERN_CHARS)]


class _PinnedTool(FunctionTool[..., object]):
    def placement(self, shared: Placement) -> Placement:
        return replace(shared, on_caller_node=True)


class FileTools(Middleware):
    """Adds ls, read_file, write_file, edit_file, glob and grep: over `ctx.files`, a directory or a Sandbox.

    A fixed `root` serves only the default tenant. For others, give a function of the Context.
    A result holds `max_chars` characters at most, and a line on how to get the rest.
    """

    def __init__(self, root: FolderSource | Sandbox | None = None, *, max_chars: int = 16_000) -> None:
        require_whole("max_chars of FileTools", max_chars, 200)
        self.sandbox = root if isinstance(root, Sandbox) else None
        self.folder = None if root is None or isinstance(root, Sandbox) else Folder(root, "The workspace")
        self._max_chars = max_chars
        make = _PinnedTool if self.folder else SandboxTool if self.sandbox else FunctionTool
        repeatable: list[Callable[..., object]] = [self.ls, self.read_file, self.write_file, self.glob, self.grep]
        # The workspace knows an edit that it has made already. A directory does not.
        edit = make(self.edit_file, idempotent=not self.folder)
        self.tools = [*(make(each, idempotent=True) for each in repeatable), edit]

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        if self.folder:
            self.folder.require_serves(ctx.tenant)

    async def ls(self, ctx: Context, path: str = ".") -> str:
        """List the files and folders directly in a folder. Paths are relative to the workspace."""
        files, path = await self._locate(ctx, path)
        if not isinstance(files, Workspace):
            names = await files.entries(path)
        else:
            if (paths := await _walk(files, path)) == [path]:
                raise FileError(f"{path!r} is a file. Read it with read_file.")
            below = (each.removeprefix(f"{path}/") for each in paths)
            names = sorted({"".join(each.partition("/")[:2]) for each in below})
        return file_views.listing(names, self._max_chars, "(No files.)")

    async def read_file(
        self, ctx: Context, path: str, offset: Position = 1, limit: Position = 2000, column: Position = 1
    ) -> str | list[Content]:
        """Read a text file, an image or a PDF. Each line follows its number and a tab, which are not part of the file.

        Args:
            offset: The first line to show.
            limit: How many lines to show.
            column: Where to start in the first line, if it is very long.
        """
        files, path = await self._locate(ctx, path)
        async with _explaining_absence(path, ctx):
            found, version = (await files.read(path), "") if isinstance(files, Workspace) else await files.view(path)
        shown: str | list[Content]
        if isinstance(found, str):
            shown = file_views.page(await _screened(found, ctx), offset, limit, column, self._max_chars)
        elif ctx.frame.env.recorder.redactor:
            raise FileError(f"{path!r} is not text, so private details in it could not be hidden. It is not shown.")
        else:
            shown = [Text(f"{path} ({found.media_type})"), found]
        if not isinstance(files, Workspace):
            await _SeenVersion(files, path, ctx).show(version)
        return shown

    async def write_file(self, ctx: Context, path: str, content: str) -> str:
        """Create a file and its folders, or replace a whole file. To change part of one, use edit_file."""
        files, path = await self._locate(ctx, path)
        if ctx.frame.env.recorder.redactor and not isinstance(files, Workspace):
            await _require_nothing_hidden(files, path, ctx)
        if not isinstance(files, Workspace):
            seen = _SeenVersion(files, path, ctx)
            await seen.set(await files.write(path, content, await seen.get()))
        else:
            await files.write(path, content)
        return f"Wrote {path}."

    async def edit_file(self, ctx: Context, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace text in a file. Edits that others make meanwhile are kept.

        Args:
            old: The exact text to replace, without line numbers. It must occur once, unless replace_all is set.
            new: What to put in its place.
        """
        files, path = await self._locate(ctx, path)
        async with _explaining_absence(path, ctx):
            if not isinstance(files, Workspace):
                before, after = await files.edit(path, old, new, replace_all)
                # An edit keeps what others have changed, but does not show it.
                # If the coordinator is lost now, the edit's result is worth more than its version.
                with suppress(Halt):
                    if await (seen := _SeenVersion(files, path, ctx)).get() in (before, None):
                        await seen.set(after)
            else:
                await files.edit(path, old, new, replace_all)
        return f"Edited {path}."

    async def glob(self, ctx: Context, pattern: Pattern, path: str = ".") -> str:
        """Find files by name. What git ignores is skipped, unless `path` names it.

        Args:
            pattern: Such as docs/**/*.{md,txt}. One with no slash, such as *.py, matches at any depth.
            path: The folder to search.
        """
        files, path = await self._locate(ctx, path)
        found = await call_anywhere(file_views.matching_paths, await _walk(files, path), path, pattern)
        return file_views.listing(found, self._max_chars, "(No files match.)")

    async def grep(
        self, ctx: Context, pattern: Pattern, path: str = ".", glob: Pattern | None = None, ignore_case: bool = False
    ) -> str:
        """Find the lines that match a regular expression, as path:line: text. Ignored files are skipped, as in glob.

        Args:
            pattern: RE2 syntax, which has no lookaround or backreferences.
            path: The file or folder to search.
            glob: Search only the files that match this, such as *.md.
        """
        files, path = await self._locate(ctx, path)
        find = await call_anywhere(file_views.finder, pattern, ignore_case=ignore_case)
        paths = await _walk(files, path)
        if glob:
            paths = await call_anywhere(file_views.matching_paths, paths, path, glob)
        rows, room, skipped, note = list[str](), self._max_chars, 0, ""
        give_up_at = time.monotonic() + SEARCH_SECONDS
        for each in paths:
            if time.monotonic() > give_up_at:
                note = f"\n(Time ran out at {each}. Narrow the path or the glob.)"
            if note or room < 0:
                break
            try:
                text = await _screened(await files.read(each), ctx)
            except FileError:
                skipped += 1
                continue
            found = await call_anywhere(file_views.matching_lines, each, text, find, room // len(each) + 1)
            rows += found
            room -= sum(len(row) + 1 for row in found)
        note += f"\n(Files skipped as binary, too large or unreadable: {skipped}.)" if skipped else ""
        return file_views.listing(rows, self._max_chars, "(No lines match.)") + note

    async def _locate(self, ctx: Context, path: str) -> tuple[Files, str]:
        if self.sandbox:
            directory: Directory | SandboxFiles = SandboxFiles(self.sandbox, ctx)
        elif self.folder:
            directory = Directory(await self.folder.path_for(ctx))
        else:
            return ctx.files, clean_path(path)
        path = directory.relative(path)
        # Offloaded results stay in the store, out of the user's directory.
        return ctx.files if OFFLOADED.fullmatch(path) else directory, path


@asynccontextmanager
async def _explaining_absence(path: str, ctx: Context) -> AsyncIterator[None]:
    try:
        yield
    except FileMissing:
        if path not in await ctx.files.list(path):
            raise
        raise FileMissing(
            f"There is no file {path!r} in the folder that these tools work on. It is among the run's stored files "
            "(files= and ctx.files), which they do not reach. Ask for it to be put in the folder."
        ) from None


class _SeenVersion:
    """The version of a file that a model knew when it wrote the reply that is being carried out.

    What that reply reads counts only for later ones. Each invocation has its own, as it has its own history.
    """

    def __init__(self, files: Directory | SandboxFiles, path: str, ctx: Context) -> None:
        # A root's address is the same in every turn.
        invocation, calls = ctx.frame.place.rsplit("/", 2)[0], ctx.address.rpartition("/")[0]
        self._fact = Fact(ctx.frame, "version seen", invocation, str(files.root / path))
        self._reply = f"{ctx.frame.env.run.salt}/{calls}"

    async def get(self) -> str | None:
        latest, read_in, earlier = await self._load()
        return earlier if read_in == self._reply else latest

    async def set(self, version: str) -> None:
        await self._fact.set(json.dumps([version, None, None]))

    async def show(self, version: str) -> None:
        latest, read_in, earlier = await self._load()
        if version != latest:
            await self._fact.set(json.dumps([version, self._reply, earlier if read_in == self._reply else latest]))

    async def _load(self) -> list[str | None]:
        stored = await self._fact.get()
        return json.loads(stored) if stored else [None, None, None]


async def _screened(text: str, ctx: Context) -> str:
    """Screened whole, since a page or an excerpt could hold just part of a match."""
    redactor = ctx.frame.env.recorder.redactor
    return await call_anywhere(redactor.text, text) if redactor else text


async def _require_nothing_hidden(files: Files, path: str, ctx: Context) -> None:
    """A model can write back only what it was shown."""
    try:
        text = await files.read(path)
    except FileError:
        return
    if await call_anywhere(ctx.frame.env.recorder.redactor.text, text) != text:
        raise FileError(f"{path!r} holds text that is hidden from you, which replacing it would lose. Use edit_file.")


async def _walk(files: Files, path: str) -> list[str]:
    if not isinstance(files, Workspace):
        return await files.walk(path)
    found = [each for each in await files.list(path) if not path or each == path or each.startswith(f"{path}/")]
    if path and not found:
        raise FileMissing(f"There is no file or folder {path!r}. List the files to see what exists.")
    return found

"""`Sandbox`, and the tools that work in one."""

import json
import os
import posixpath
import secrets
import stat
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from greenroom.components.tools.base import Approval, Tool, ToolError
from greenroom.components.tools.function import FunctionTool
from greenroom.context import Context
from greenroom.core.codec import pack
from greenroom.core.options import require_seconds, require_whole
from greenroom.core.placement import Placement
from greenroom.sandbox.bubblewrap import Bubblewrap
from greenroom.sandbox.layer import Discard, Layer, Outcome
from greenroom.sandbox.protocol import HOME, KEY_FILES, Archive, Backend, Box, BoxSpec, Language, Report
from greenroom.schema.errors import DefinitionError
from greenroom.workspace.table import SHELLS, Entry

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Path = str | os.PathLike[str]
_MAX_BACKGROUND = 16
_INCIDENTAL = frozenset({".git", "__pycache__"})
_MB = 1 << 20


class SandboxTool(FunctionTool[..., object]):
    """A tool that runs on its agent's worker, so that one call finds the box and the processes of the last."""

    always_counted = True

    def placement(self, shared: Placement) -> None:
        return None


@dataclass
class _Shell:
    """What lasts between one agent's commands: a script that restores its state, and its background commands.

    Those are by the model's id for each: its name in the box, and how it began.
    """

    state: str = ""
    background: dict[str, list[str]] = field(default_factory=dict)


class Sandbox:
    """A confined place for a model's commands. Each session, else each run, gets its own copy of `folder`.

    Give it to a DeepAgent as `sandbox=`, or give its `tools` to any agent.

    Args:
        folder: What the copy starts with. It is read once, and never changed.
        network: Whether commands share this machine's network.
        approval: As for a tool. By default, commands need approval only if they have the network.
        mounts: By their path inside, folders or files of the node that commands may read.
        env: Variables for commands, which inherit none.
        exclude: What else to leave out of the copy besides .env files and .venv, as patterns of a .gitignore.
        timeout: The seconds that a command gets. The model can ask for up to `max_timeout`.
        max_output: The bytes of a command's output that are kept.
    """

    def __init__(
        self,
        folder: _Path | None = None,
        network: bool = False,
        *,
        approval: Approval | None = None,
        mounts: Mapping[str, _Path] | None = None,
        env: Mapping[str, str] | None = None,
        exclude: Sequence[str] = (),
        timeout: float = 120,
        max_timeout: float = 1800,
        max_output: int = 20_000,
        memory_mb: int = 2048,
        disk_mb: int = 1024,
        processes: int = 256,
        backend: Backend | None = None,
    ) -> None:
        if not isinstance(network, bool):
            raise DefinitionError(f"A Sandbox's network is True or False, not {network!r}.")
        self._exclude = [*KEY_FILES, ".venv", *_checked_patterns(exclude), ".greenroom"]
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        if self._folder and not (folder and self._folder.is_dir()):
            raise DefinitionError(f"A Sandbox starts from {str(folder)!r}, which is not a folder. Create it.")
        require_seconds("A Sandbox's timeout", timeout)
        require_seconds("A Sandbox's max_timeout", max_timeout)
        sizes = {"max_output": max_output, "memory_mb": memory_mb, "disk_mb": disk_mb, "processes": processes}
        for name, size in sizes.items():
            require_whole(f"A Sandbox's {name}", size, 1)
        if wrong := [name for name, value in (env or {}).items() if not isinstance(value, str)]:
            raise DefinitionError(f"The values of a Sandbox's env must be text, and {wrong[0]!r} is not.")
        limits = {"max_output": max_output, "memory": memory_mb * _MB, "disk": disk_mb * _MB, "processes": processes}
        self._empty = BoxSpec(Archive.of({}), {}, _checked_mounts(mounts or {}), dict(env or {}), network, limits)
        self._timeout, self._max_timeout = timeout, max(timeout, max_timeout)
        self.backend, self._id = backend or Bubblewrap(), secrets.token_hex()
        self._approval = network if approval is None else approval

    @cached_property
    def shell(self) -> Tool:
        """The tool that runs a `command` in bash."""
        return self._tool(
            "shell",
            self._shell,
            "Run a bash command, and read what it prints. The working folder and exported variables last from one "
            "call to the next. What it starts ends with it, so use `background` for a server.",
        )

    @cached_property
    def python(self) -> Tool:
        """The tool that runs Python `code`."""
        return self._tool("python", self._python, "Run a Python script in a new process, and read what it prints.")

    @cached_property
    def process(self) -> Tool:
        """The tool that reads or stops a background command."""
        return SandboxTool(self._process, name="process", idempotent=True)

    @property
    def tools(self) -> list[Tool]:
        return [self.shell, self.python, self.process]

    def _tool(self, name: str, function: Callable[..., object], purpose: str) -> Tool:
        network = self._empty.network
        description = (
            f"{purpose} It runs in a sandbox with {'the' if network else 'no'} network, and gets no input. Files in "
            f"{HOME} are kept; /tmp is for large or temporary ones. It gets {self._timeout:g} seconds, "
            f"or a `timeout` of up to {self._max_timeout:g}."
        )
        # Without the network, all that a command does is in its record, so a lost one can run again.
        return SandboxTool(
            function, name=name, description=description, approval=self._approval, idempotent=not network
        )

    def include(self, path: str, scripts: Mapping[str, str]) -> None:
        """Put these texts, by their relative paths, in a read-only folder. Each can be run."""
        files = {name: (stat.S_IFREG | 0o755, text.encode()) for name, text in scripts.items()}
        files |= {str(folder): (stat.S_IFDIR, b"") for name in scripts for folder in Path(name).parents[:-1]}
        self._empty = replace(self._empty, included={**self._empty.included, path: Archive.of(files)})
        for tool in self.shell, self.python:
            if (note := f" {path} can be read and run.") not in tool.description:
                tool.description += note
                vars(tool).pop("spec", None)

    @cached_property
    def _archive(self) -> Archive:
        return Archive.of_folder(self._folder, self._exclude) if self._folder else self._empty.folder

    @cached_property
    def folder_digest(self) -> bytes:
        """It tells one folder's content from another's, and is the same for two checkouts of one commit."""
        files = (each for each in self._archive.files() if _INCIDENTAL.isdisjoint(each[0].split("/")))
        return blake2b(pack(list(files), limit=None), digest_size=16).digest()

    def __getstate__(self) -> dict[str, Any]:
        """The folder travels with the definition, since another node may not have it."""
        return {**vars(self), "_archive": self._archive}

    def layer(self, ctx: Context) -> AbstractContextManager[Layer]:
        env = ctx.frame.env
        key = self._id, ctx.tenant, ctx.session, None if ctx.session else env.run.salt
        # A box waits a while for a session's next turn, or for an approval.
        until = None if ctx.session or self._approval else env.journal.run_left
        return env.resources.borrow(key, lambda: Layer(self.backend, self._spec, str(self._folder or "")), until)

    def _spec(self) -> BoxSpec:
        return replace(self._empty, folder=self._archive)

    async def _shell(self, ctx: Context, command: str, timeout: Seconds | None = None, background: bool = False) -> str:
        """Run a command.

        Args:
            timeout: In seconds.
            background: Return at once, with an id for the process tool.
        """
        if not background:
            return await self._run(ctx, "shell", command, timeout)

        async def start(box: Box, shell: _Shell) -> Outcome:
            if len(shell.background) >= _MAX_BACKGROUND:
                return Outcome(f"{_MAX_BACKGROUND} background commands are open. Stop one first.", failed=True)
            # A scripted or replayed model can only name an id that is the same each time.
            name = str(max(map(int, shell.background), default=0) + 1)
            # The box of an earlier turn, on another worker, may still run a command with that id.
            await box.start(unique := f"{_shell_path(ctx)}:{secrets.token_urlsafe(6)}", "shell", command, shell.state)
            shell.background[name] = [unique, command[:200]]
            return Outcome(f"Started in the background, with id {name}.")

        return await self._in_shell(ctx, start)

    async def _python(self, ctx: Context, code: str, timeout: Seconds | None = None) -> str:
        return await self._run(ctx, "python", code, timeout)

    async def _run(self, ctx: Context, language: Language, source: str, timeout: float | None) -> str:
        seconds = min(timeout or self._timeout, self._max_timeout)

        async def run(box: Box, shell: _Shell) -> Outcome:
            await box.start("foreground", language, source, shell.state)
            report = await box.wait("foreground", seconds, stop=True)
            shell.state = report.state
            return self._outcome(report, f"It hit the time limit of {seconds:g} seconds, and was killed.")

        return await self._in_shell(ctx, run)

    async def _process(self, ctx: Context, id: int, wait: Seconds = 0, stop: bool = False) -> str:
        """Read what a background command has printed since you last looked, or stop it.

        Args:
            wait: First wait up to this many seconds for it to end.
        """

        async def look(box: Box, shell: _Shell) -> Outcome:
            if str(id) not in shell.background:
                return Outcome(f"There is no background command {id}.", failed=True)
            report = await box.wait(shell.background[str(id)][0], min(wait, self._max_timeout), stop)
            if report.code is None:
                return Outcome(f"It is still running.\n{report.output}".rstrip())
            del shell.background[str(id)]
            if report.limit == "time" or not (report.limit or report.code):
                return Outcome(f"It {'was stopped' if report.limit else 'has finished'}.\n{report.output}".rstrip())
            return self._outcome(report, "")

        return await self._in_shell(ctx, look)

    async def _in_shell(self, ctx: Context, work: Callable[[Box, _Shell], Awaitable[Outcome]]) -> str:
        path = _shell_path(ctx)

        async def with_shell(box: Box) -> Outcome:
            shell = _Shell(**json.loads(layer.notes[path].data)) if path in layer.notes else _Shell()
            running = {each for each in await box.running() if each.rpartition(":")[0] == path}
            # The model has been told that these are gone, or never knew of them.
            for each in running - {unique for unique, _ in shell.background.values()}:
                await box.wait(each, 0, stop=True)
            gone = [name for name, (unique, _) in shell.background.items() if unique not in running]
            lost = "".join(f"\n  {name}: {shell.background.pop(name)[1]}" for name in gone)
            outcome = await work(box, shell)
            if lost:
                news = f"The sandbox was rebuilt, with an empty /tmp. These background commands are gone:{lost}"
                outcome.text = f"[{news}]\n{outcome.text}"
            outcome.notes[path] = Entry(stat.S_IFREG, json.dumps(asdict(shell)).encode())
            return outcome

        with self.layer(ctx) as layer:
            outcome = await layer.change(ctx.frame, with_shell, repeatable=False)
        if outcome.failed:
            raise ToolError(outcome.text)
        return outcome.text

    def _outcome(self, report: Report, timed_out: str) -> Outcome:
        limits = self._empty.limits
        if report.limit == "disk":
            raise Discard(f"It hit the disk limit of {limits['disk'] // _MB} MB, and was killed.")
        if report.code == 0:
            return Outcome(report.output or "It succeeded, and printed nothing.")
        reasons = {
            "time": timed_out,
            "memory": f"The sandbox hit its limit of {limits['memory'] // _MB} MB of memory, so it was killed.",
            "processes": f"The sandbox hit its limit of {limits['processes']} processes, so it was killed.",
        }
        code = report.code or 0
        reason = reasons.get(report.limit, f"Exit code {code}." if code > 0 else f"Killed by signal {-code}.")
        return Outcome(f"{reason}\n{report.output}".rstrip(), failed=True)


def _shell_path(ctx: Context) -> str:
    """Each invocation of an agent, or chat, has a shell. A call's address ends with the tools node and the tool."""
    env = ctx.frame.env
    return SHELLS + env.run.in_tree(env.chat or ctx.frame.address.rsplit("/", 2)[0])


def _checked_patterns(patterns: Sequence[str]) -> Sequence[str]:
    """One that could match nothing is refused, since what it was meant to hide would be copied."""
    from pathspec import GitIgnoreSpec

    if isinstance(patterns, str):
        raise DefinitionError(f"A Sandbox's exclude is a list of patterns: exclude=[{patterns!r}].")
    for each in (listed := list(patterns)):
        with suppress(ValueError):
            is_relative = isinstance(each, str) and {".", ".."}.isdisjoint(each.split("/"))
            if is_relative and any(rule.include is not None for rule in GitIgnoreSpec.from_lines([each]).patterns):
                continue
        raise DefinitionError(
            f'exclude takes patterns as in a .gitignore, such as "*.pem" or "data/raw", not {each!r}.'
        )
    return listed


def _checked_mounts(mounts: Mapping[str, _Path]) -> dict[str, str]:
    if not isinstance(mounts, Mapping):
        raise DefinitionError('mounts maps a path inside the sandbox to one outside: mounts={"/data": "data"}.')
    checked = {}
    for inside, outside in mounts.items():
        clean = posixpath.normpath(inside)
        if not clean.startswith("/") or f"/{clean.lstrip('/').partition('/')[0]}" in ("/", HOME, "/proc", "/run"):
            raise DefinitionError(f"Nothing can be mounted at {inside!r}. Choose an absolute path, such as /data.")
        if not (path := Path(outside).expanduser().resolve()).exists():
            raise DefinitionError(f"The mount {os.fspath(outside)!r} does not exist. Create it.")
        checked[clean] = str(path)
    return checked

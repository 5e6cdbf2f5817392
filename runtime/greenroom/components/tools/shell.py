"""Tools that run a model's shell commands and Python code.

This is not a security sandbox: the code can do whatever the program's user can.
"""

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack

from greenroom.components.tools.base import Approval, Tool, ToolError, ToolOptions
from greenroom.components.tools.folder import Folder, FolderSource
from greenroom.context import Context
from greenroom.core.placement import Placement
from greenroom.schema.errors import DefinitionError

INHERITED_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")


class CommandOptions(TypedDict, total=False):
    name: str
    approval: Approval
    timeout: float
    max_output: int
    env: Mapping[str, str]


def shell_tool(root: FolderSource, **options: Unpack[CommandOptions]) -> Tool:
    """A tool that runs a `command` in the folder `root`, once approved. It is not a security sandbox.

    A fixed `root` serves only the default tenant. For others, give a function of the Context.
    `timeout` is in seconds (120) and `max_output` in bytes (20,000). `env` adds to the few variables inherited.
    """
    return CommandTool("shell", root, **options)


def python_tool(root: FolderSource, **options: Unpack[CommandOptions]) -> Tool:
    """As `shell_tool`, for Python `code`, which runs in a new process of this interpreter."""
    return CommandTool("python", root, **options)


class CommandTool(Tool):
    def __init__(
        self,
        language: Literal["shell", "python"],
        root: FolderSource,
        *,
        name: str = "",
        approval: Approval = True,
        timeout: float = 120,
        max_output: int = 20_000,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self._language = name or language, language
        self._folder = Folder(root, f"Tool {self.name!r}")
        for option, limit in {"timeout": timeout, "max_output": max_output}.items():
            if not isinstance(limit, int | float) or not 0 < limit < float("inf"):
                raise DefinitionError(f"Tool {self.name!r}: {option} must be a number above 0, not {limit!r}.")
        self._timeout, self._max_output, self._env = timeout, int(max_output), dict(env or {})
        if wrong := [name for name, value in self._env.items() if not isinstance(value, str)]:
            raise DefinitionError(f"Tool {self.name!r}: the values of env must be text, and {wrong[0]!r} is not.")
        # The runtime's own timeout would make the outcome unknown. Here the kill is certain, so it is a result.
        self.options = ToolOptions(approval=approval, isolated=True)
        self._parameter = "command" if language == "shell" else "code"
        self.parameters = {
            "type": "object",
            "properties": {self._parameter: {"type": "string"}},
            "required": [self._parameter],
            "additionalProperties": False,
        }
        self.description = (
            f"Run {'a shell command' if language == 'shell' else 'a Python script'} in the working folder, and read "
            f"what it prints. It gets no input and {timeout:g} seconds. Only files last from one call to the next: "
            "variables are lost, and background processes are killed."
        )

    def placement(self, shared: Placement) -> Placement | None:
        own = super().placement(shared)
        return own and replace(own, on_caller_node=True)

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        # Nobody is asked to approve a call that cannot run.
        self._folder.require_serves(ctx.tenant)
        return await super().needs_approval(arguments, ctx)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> str:
        # psutil is slow to load, and most programs run no commands.
        from greenroom.components.tools.processes import run_command

        root = await self._folder.path_for(ctx)
        command, stdin = self._invocation(arguments[self._parameter])
        env = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ} | self._env
        try:
            ended = await run_command(command, stdin, root, env, self._timeout, self._max_output)
        except (OSError, ValueError) as error:
            raise ToolError(f"Nothing ran, because the process could not start: {error}") from None
        if ended.code == 0:
            return ended.output or "It succeeded, and printed nothing."
        if ended.code is None:
            reason = (
                f"It hit the time limit of {self._timeout:g} seconds, and was killed with the processes it started. "
                "What it had done by then stays done."
            )
        else:
            reason = f"Exit code {ended.code}." if ended.code > 0 else f"Killed by signal {-ended.code}."
        raise ToolError(f"{reason}\n{ended.output}".rstrip())

    def _invocation(self, source: str) -> tuple[list[str], bytes]:
        if self._language == "shell":
            return [shutil.which("bash") or "/bin/sh", "-c", source], b""
        # Unbuffered, so that what it printed survives a kill.
        return [sys.executable, "-u", "-X", "utf8", "-"], source.encode()

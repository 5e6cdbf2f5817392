"""An MCP server as an item of `tools=`."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from greenroom.components.mcp.config import read_config
from greenroom.components.mcp.target import Pairs, Target
from greenroom.components.tools.base import Tool, ToolOptions, legal_name
from greenroom.components.tools.toolset import Toolset
from greenroom.context import Context
from greenroom.core.extras import install_advice
from greenroom.core.functions import call_anywhere, start
from greenroom.core.options import require_known
from greenroom.core.placement import Placement
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import ToolSpec

if TYPE_CHECKING:
    from greenroom.components.mcp.connection import Connection

logger = logging.getLogger("greenroom")
Names = Collection[str]
Secrets = Mapping[str, str] | Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]]
Predicate = Callable[[str, dict[str, Any], Context], bool | Awaitable[bool]]


class MCPServer(Toolset):
    """The tools of an MCP server, as an item of `tools=`.

    Give a `command` (stdio) or a `url` (streamable HTTP, or the older transport with `sse`).
    Options name tools as the server does, with no prefix.
    """

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] = (),
        env: Secrets | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Secrets | None = None,
        sse: bool = False,
        scope: Literal["run", "shared"] = "run",
        prefix: str = "",
        include: Names | None = None,
        exclude: Names = (),
        approval: bool | Names | Predicate = False,
        idempotent: bool | Names = False,
        timeout: float = 60,
        connect_timeout: float = 30,
    ) -> None:
        if find_spec("mcp") is None:
            raise DefinitionError(f"MCPServer needs the mcp package. {install_advice('mcp')}")
        lists = {
            "command": command,
            "include": () if include is None else include,
            "exclude": exclude,
            "approval": () if isinstance(approval, bool) or callable(approval) else approval,
            "idempotent": () if isinstance(idempotent, bool) else idempotent,
        }
        problems = {
            "needs either command=[...] or url=": bool(command) == bool(url),
            "needs a url that starts with http:// or https://": url and not url.startswith(("http://", "https://")),
            "takes headers= and sse= only with url=": (headers or sse) and not url,
            "takes env= and cwd= only with command=": url and (env or cwd),
            'needs scope="run" or scope="shared"': scope not in ("run", "shared"),
            "needs timeouts above zero": not (_is_positive(timeout) and _is_positive(connect_timeout)),
            **{f"needs a list for {option}=": not _is_list(given) for option, given in lists.items()},
        }
        if problem := next((problem for problem, found in problems.items() if found), None):
            raise DefinitionError(f"The MCP server {name!r} {problem}.")
        self.name, self.scope, self.prefix, self.timeout = name, scope, prefix, timeout
        self.include, self.exclude, self.approval, self.idempotent = include, exclude, approval, idempotent
        self._headers, self._env = (each if callable(each) else dict(_checked(each or {})) for each in (headers, env))
        folder = None if cwd is None else os.fspath(cwd)
        words = tuple(os.fspath(part) for part in command)
        self._target = Target(name, url, words, folder, (), (), connect_timeout, sse, scope == "run")

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str], *names: str, variables: Mapping[str, str] | None = None, **options: Any
    ) -> list[Self]:
        """The servers of an `mcp.json`: those named, or else all that are not disabled.

        `variables` fill in `${NAME}` ahead of the environment. `options` go to each server, whose `prefix` is
        otherwise its name and an underscore.
        """
        require_known("MCPServer.from_config", options, list(signature(cls).parameters)[1:])
        servers = []
        for name, given in read_config(Path(path).expanduser().absolute(), names, variables or {}).items():
            server = cls(name, **{"prefix": f"{name}_", **given, **options})
            # What the file withholds stays withheld.
            server.exclude = [*server.exclude, *given["exclude"]]
            servers.append(server)
        return servers

    async def list_tools(self, ctx: Context) -> Sequence[ToolSpec | str]:
        await _load_mcp()
        from greenroom.components.mcp.calls import list_tools

        listing = await list_tools(self, ctx)
        names = [*(spec.name for spec in listing.tools), *listing.malformed]
        # A misspelt name would leave a tool exposed or ungated.
        for option in "include", "exclude", "approval", "idempotent":
            if isinstance(named := getattr(self, option), Collection) and (unknown := set(named) - set(names)):
                raise DefinitionError(
                    f"{option}= names {', '.join(sorted(unknown))}, which the MCP server {self.name!r} lacks. "
                    f"Its tools are: {', '.join(names) or 'none'}."
                )
        offered: dict[str, ToolSpec] = {}
        problems = {name: problem for name, problem in listing.malformed.items() if self._offers(name)}
        for spec in (spec for spec in listing.tools if self._offers(spec.name)):
            if not spec.name:
                problems[spec.name] = "it has no name"
            elif offered.setdefault(legal_name(self.prefix + spec.name), spec) != spec:
                problems[spec.name] = "an earlier tool is known by the same name"
        notes = [
            f"The tool {name!r} of the MCP server {self.name!r} is left out: {why}." for name, why in problems.items()
        ]
        for note in notes:
            logger.warning("%s", note)
        if listing.instructions.strip() and offered:
            tools = f", whose tools' names start with {legal_name(self.prefix)}" if self.prefix else ""
            notes.append(f"Instructions from the MCP server {self.name!r}{tools}:\n{listing.instructions.strip()}")
        return [*offered.values(), *notes]

    def tool(self, spec: ToolSpec) -> Tool | None:
        return _MCPTool(self, spec) if self._offers(spec.name) else None

    def placement(self, shared: Placement) -> Placement:
        # Replicas would each open a connection of their own for one run.
        return replace(shared, replicas=1) if self.scope == "run" else shared

    @asynccontextmanager
    async def connection(self, ctx: Context) -> AsyncIterator["Connection"]:
        """This run's or tenant's connection, which may still be opening."""
        from greenroom.components.mcp.connection import Connection

        target = replace(self._target, headers=await _pairs(self._headers, ctx), env=await _pairs(self._env, ctx))
        env, per_run = ctx.frame.env, self.scope == "run"
        key = target, ctx.tenant, env.run.salt if per_run else None

        async def until() -> bool:
            """A connection outlasts a pause only if the server may hold something for the run."""
            return await env.journal.run_left() and bool(connection.users)

        with env.resources.borrow(key, lambda: Connection(target), until if per_run else None) as connection:
            yield connection

    def _offers(self, name: str) -> bool:
        return (self.include is None or name in self.include) and name not in self.exclude


class _MCPTool(Tool):
    """One tool of an MCP server."""

    def __init__(self, server: MCPServer, spec: ToolSpec) -> None:
        self._server, self._remote_name = server, spec.name
        self.name, self.description, self.parameters = server.prefix + spec.name, spec.description, spec.parameters
        gated = callable(server.approval) or _covers(server.approval, spec.name)
        self.options = ToolOptions(approval=gated, idempotent=_covers(server.idempotent, spec.name))

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        if callable(predicate := self._server.approval):
            return bool(await start(partial(predicate, self._remote_name, arguments, ctx)))
        return await super().needs_approval(arguments, ctx)

    def placement(self, shared: Placement) -> Placement:
        return self._server.placement(shared)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        await _load_mcp()
        from greenroom.components.mcp.calls import call_tool

        return await call_tool(self._server, self._remote_name, arguments, ctx)


async def _load_mcp() -> None:
    """In a thread, since it takes long enough to hold up the actor's other calls."""
    if "greenroom.components.mcp.calls" not in sys.modules:
        await asyncio.to_thread(import_module, "mcp")


def _is_positive(seconds: object) -> bool:
    return isinstance(seconds, int | float) and seconds > 0


def _is_list(given: object) -> bool:
    """An iterator would be used up by its first search, and then gate or withhold nothing."""
    return isinstance(given, Collection) and not isinstance(given, str)


def _covers(choice: bool | Names, name: str) -> bool:
    return choice if isinstance(choice, bool) else name in choice


async def _pairs(secrets: Secrets, ctx: Context) -> Pairs:
    return _checked(await call_anywhere(secrets, ctx) if callable(secrets) else secrets)


def _checked(given: Mapping[str, str]) -> Pairs:
    if not isinstance(given, Mapping):
        raise DefinitionError(f"An MCP server's headers and env must be a dict, not {type(given).__name__}.")
    if wrong := [name for name, value in given.items() if not isinstance(value, str)]:
        raise DefinitionError(f"An MCP server's headers and env must be text, and {wrong[0]!r} is not.")
    return tuple(sorted(given.items()))

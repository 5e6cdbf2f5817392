"""The user's program as the command line named it, and the commands that come back to it."""

import shlex
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Literal

from greenroom.cli.screen import Screen
from greenroom.cli.targets import load_runner
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.options import check_names
from greenroom.schema.errors import InvalidInput
from greenroom.stores.urls import without_password


class Program:
    def __init__(
        self,
        target: str | list[str],
        store: str | None,
        host: Literal["ray", "local"] | None,
        address: str | None,
        tenant: str,
    ) -> None:
        check_names(tenant=tenant)
        if address and host == "local":
            raise InvalidInput("An address needs Ray, but --host or GREENROOM_HOST is local. Add --host ray.")
        targets = [target] if isinstance(target, str) else target
        self.target, self.tenant = targets[0], tenant
        self.runner = load_runner(*targets).elsewhere(store=store, host=host, address=address)
        self._where = where_flags(tenant, store=store, host=host, address=address)

    @asynccontextmanager
    async def opened(self, screen: Screen) -> AsyncIterator[None]:
        async with AsyncExitStack() as cleanup:
            # What tools print is not the result.
            cleanup.enter_context(redirect_stdout(sys.stderr))
            with screen.notes.status("Starting") if screen.animated else nullcontext():
                await cleanup.enter_async_context(self.runner)
            yield

    async def drain(self, screen: Screen) -> None:
        screen.note("Stopping once the tools at work have finished. A second signal stops at once.")
        await self.runner.drain()

    def command(self, name: str, *flags: str) -> str:
        return command_line(name, [self.target], [*self._where, *flags])

    def resume_command(self, run_id: str, *flags: str) -> str:
        return command_line("resume", [self.target, run_id], [*self._where, *flags])


def where_flags(tenant: str, **options: str | None) -> list[str]:
    if store := options.get("store"):
        options["store"] = without_password(store)
    given = options | {"tenant": None if tenant == DEFAULT_TENANT else tenant}
    return [word for name, value in given.items() if value for word in (f"--{name}", value)]


def command_line(name: str, arguments: list[str], flags: list[str], folder: Path | None = None) -> str:
    """For a POSIX shell in `folder`, which is the current one by default."""
    looks_like_flag = any(each.startswith("-") for each in arguments)
    words = [*flags, "--", *arguments] if looks_like_flag else [*arguments, *flags]
    return shlex.join([*_executable(folder or Path.cwd()), name, *words])


def _executable(folder: Path) -> list[str]:
    """The shortest way to reach this installation, whether or not its environment is active."""
    script = Path(sys.executable).with_name("greenroom")
    if not script.is_file():
        return [sys.executable, "-m", "greenroom"]
    if shutil.which("greenroom") == str(script):
        return ["greenroom"]
    nearby = script.parent.parent.is_relative_to(folder)
    return [str(script.relative_to(folder) if nearby else script)]

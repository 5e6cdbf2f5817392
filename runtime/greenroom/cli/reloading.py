"""Reloading on save. Each version of the program gets a new process, so nothing of the old one lingers."""

import asyncio
import json
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from greenroom.cli import dev_server
from greenroom.cli.environment import DOTENV, real_environment
from greenroom.cli.screen import Screen
from greenroom.cli.targets import folder_of
from greenroom.core.extras import needing_extra
from greenroom.core.futures import cancel_and_wait
from greenroom.schema.errors import InvalidInput
from greenroom.server.app import error_app
from greenroom.server.serving import serving_on

with needing_extra("server"):
    from watchfiles import awatch

# What a server gets for closing, on top of its drain, before it is taken to be stuck.
CLOSING_SECONDS = 15


class Reloader:
    """The owner of the listening socket, which it lends to one server after another.

    A request that arrives between two servers waits in the socket's queue.
    """

    def __init__(self, settings: dev_server.DevSettings, listener: socket.socket, screen: Screen) -> None:
        self._settings, self._listener, self._screen = settings, listener, screen
        self._folders = {Path.cwd(), *filter(Path.is_dir, map(folder_of, settings.targets))}

    async def run(self, stopping: asyncio.Event) -> None:
        """Serve until `stopping` is set."""
        # Its first turn comes once the watch below is in place, so no save is missed.
        version = asyncio.create_task(self._serve())
        saves = awatch(
            *self._folders,
            watch_filter=lambda _, path: self._is_source(Path(path)),
            stop_event=stopping,
            ignore_permission_denied=True,
        )
        try:
            async for changes in saves:
                self._screen.note(f"Reloading for {', '.join(sorted({Path(path).name for _, path in changes})[:5])}.")
                await cancel_and_wait([version])
                version = asyncio.create_task(self._serve())
            self._screen.note("Stopping once the tools at work have finished. A second signal stops at once.")
        except OSError as error:
            raise InvalidInput(f"Cannot watch for saves ({error}). Start from a folder with fewer files.") from None
        finally:
            await cancel_and_wait([version])

    def _is_source(self, path: Path) -> bool:
        """Whether it is .env, or a Python file that is neither hidden nor installed."""
        if path.suffix != ".py" or "site-packages" in path.parts:
            return path == DOTENV.absolute()
        inside = (path.relative_to(folder) for folder in self._folders if path.is_relative_to(folder))
        return any(not any(part.startswith(".") for part in each.parts) for each in inside)

    async def _serve(self) -> None:
        """Until cancelled: the program, and if that ends, the reason why."""
        async with self._server() as (process, errors):
            problem = (await errors.read()).decode()
            problem = problem or f"The program ended by itself, with exit code {await process.wait()}."
        self._screen.error(problem)
        self._screen.note("Waiting for you to save a file.")
        app = error_app(problem, {self._settings.key: self._settings.tenant})
        async with serving_on(app, self._listener.dup()):
            await asyncio.Future()

    @asynccontextmanager
    async def _server(self) -> AsyncIterator[tuple[asyncio.subprocess.Process, asyncio.StreamReader]]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(json.dumps(asdict(self._settings)).encode() + b"\n")
            lent = self._listener.fileno(), theirs.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", dev_server.__name__, *map(str, lent)),
                pass_fds=lent,
                # Python would take cached bytecode for current after an edit of equal length in the same second.
                env=real_environment() | {"PYTHONDONTWRITEBYTECODE": "1"},
                # Ctrl-C is for this process alone, which passes it on.
                start_new_session=True,
            )
            theirs.close()
            errors, writer = await asyncio.open_connection(sock=ours)
            try:
                yield process, errors
            finally:
                try:
                    await self._stop(process)
                finally:
                    writer.close()
                    with suppress(OSError):
                        await writer.wait_closed()

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        with suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), self._settings.drain + CLOSING_SECONDS)
            except TimeoutError:
                self._screen.note("The program did not stop, so it was killed.")
                process.kill()
                await process.wait()

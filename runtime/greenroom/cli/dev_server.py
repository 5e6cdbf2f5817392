"""The process in which `greenroom dev` loads and serves one version of the program."""

import asyncio
import json
import os
import socket
import sys
import threading
from dataclasses import dataclass
from typing import Literal

from greenroom.cli.environment import dotenv_loaded
from greenroom.cli.exits import ExitCode
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.stopping import stop_requests
from greenroom.schema.errors import GreenroomError
from greenroom.server import create_app
from greenroom.server.serving import serving_on

EXIT_SECONDS = 2


@dataclass(frozen=True)
class DevSettings:
    """What stays the same across reloads."""

    targets: list[str]
    store: str | None
    host: Literal["ray", "local"] | None
    address: str | None
    tenant: str
    drain: float
    key: str


def main() -> None:
    """The arguments are two inherited sockets: the listener, and a line to the Reloader.

    The settings come down that line, where other users cannot read the key, and an error goes back up it.
    """
    listener, parent = sockets = [socket.socket(fileno=int(each)) for each in sys.argv[1:]]
    for each in sockets:
        each.set_inheritable(False)
    with parent.makefile() as lines:
        settings = DevSettings(**json.loads(lines.readline()))
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    try:
        with dotenv_loaded():
            asyncio.run(_serve(settings, listener))
    except GreenroomError as error:
        parent.sendall(str(error).encode(errors="backslashreplace"))
    parent.shutdown(socket.SHUT_WR)


def _end_with(parent: socket.socket) -> None:
    """A killed Reloader must not leave a server behind, holding its port."""
    try:
        parent.recv(1)
    finally:
        os._exit(ExitCode.INTERRUPTED)


async def _serve(settings: DevSettings, listener: socket.socket) -> None:
    screen = Screen()
    program = Program(settings.targets, settings.store, settings.host, settings.address, settings.tenant)
    # A private Ray would take seconds to start at every save.
    host = settings.host or ("ray" if program.runner.address else "local")
    program.runner = runner = program.runner.elsewhere(host=host, drain=settings.drain)
    app = create_app(runner, {settings.key: settings.tenant}, tracebacks=True)
    with stop_requests() as stopping:
        async with program.opened(screen), serving_on(app, listener):
            screen.note(f"Serving {', '.join(runner.roots)}. Saving a file reloads, and Ctrl-C stops.")
            await stopping.wait()
            await runner.drain()
    # Python would wait for ever for the thread of a tool that was cut off.
    deadline = threading.Timer(EXIT_SECONDS, os._exit, [ExitCode.INTERRUPTED])
    deadline.daemon = True
    deadline.start()


if __name__ == "__main__":
    main()

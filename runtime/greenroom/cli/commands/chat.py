import asyncio
import re
import secrets
import select
import sys
from collections.abc import AsyncIterator
from contextlib import suppress

from greenroom.cli import options
from greenroom.cli.driving import drive
from greenroom.cli.exits import ExitCode
from greenroom.cli.parsing import attachment, piped_text, values_from
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.core.codec import MAX_VALUE_BYTES
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import InvalidInput
from greenroom.schema.messages import Message

STDIN_POLL_SECONDS = 0.05
HELP = (
    "Each line is a turn. /attach FILE sends a file with the next one. /exit, /quit or Ctrl-D leaves. "
    "To send a word that starts with /, put a space before it."
)


async def chat(
    target: options.Target,
    attach: options.Attach = None,
    session: options.Session = None,
    on_busy: options.OnBusy = "reject",
    values: options.Values = None,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Talk to an agent, a line a turn, in one session."""
    screen, program = Screen(as_json), Program(target, store, host, address, tenant)
    root, entries, code = program.runner.root, values_from(values), ExitCode.COMPLETED
    if root.kind != "agent":
        raise InvalidInput(f"{root.name!r} is not an agent, so it keeps no conversation. Use `greenroom run`.")
    session = session or f"chat-{secrets.token_hex(4)}"
    attached = [attachment(name) for name in attach or ()]
    async with program.opened(screen):
        if screen.attended:
            screen.note(f"Talking to {root.name} in session {session}. /exit leaves.")
        async for line in _typed_lines(screen) if screen.attended else _piped_lines():
            if line.rstrip() in ("/exit", "/quit"):
                break
            if line.split()[:1] == ["/attach"] and line.startswith("/"):
                try:
                    attached.append(attachment(line.removeprefix("/attach").strip()))
                except InvalidInput as error:
                    if not screen.attended:
                        raise
                    screen.error(str(error))
                continue
            if is_command := re.fullmatch(r"/[a-z?]+\s*", line):
                screen.note(
                    HELP if line.rstrip() in ("/help", "/?") else f"There is no command {line.rstrip()}. {HELP}"
                )
            if is_command or not line.strip():
                continue
            message, attached = Message.user(line, *attached), []
            turn = program.runner.run(message, session=session, tenant=tenant, values=entries, on_busy=on_busy)
            code = await drive(screen, program, turn, prompt=True)
            # A paused turn holds the session. A script's next line would build on a turn that failed.
            if code == ExitCode.PAUSED or (code and not screen.attended):
                break
    screen.notes.print(f"Continue with: {program.command('chat', '--session', session)}", style="dim")
    return code


async def _typed_lines(screen: Screen) -> AsyncIterator[str]:
    from greenroom.cli.prompts import Keyboard

    keyboard = Keyboard()
    with suppress(EOFError):
        while True:
            screen.notes.print()
            yield await keyboard.line("> ")


async def _piped_lines() -> AsyncIterator[str]:
    """Polled, because a thread blocked on stdin would keep the process alive after Ctrl-C."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        while True:
            if not select.select([stdin], [], [], 0)[0]:
                await asyncio.sleep(STDIN_POLL_SECONDS)
            elif line := stdin.readline(MAX_VALUE_BYTES + 1):
                yield piped_text(line).rstrip("\r\n")
            else:
                return

from typing import Annotated

from typer import Option

from greenroom.cli import options
from greenroom.cli.driving import drive
from greenroom.cli.exits import ExitCode
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.core.journal.protocol import DEFAULT_TENANT


async def fork(
    target: options.Target,
    run_id: options.RunId,
    at: Annotated[int, Option(metavar="CURSOR", help="Keep what happened up to here. 'greenroom show' has cursors.")],
    fork_id: Annotated[str | None, Option(metavar="ID", help="An id used before gives that fork again.")] = None,
    no_prompt: options.NoPrompt = False,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Start a new run from the middle of another."""
    screen, program = Screen(as_json), Program(target, store, host, address, tenant)
    # A mistyped id is refused before Ray is started.
    async with existing_store(program.runner.location) as operations:
        await operations.summary(run_id, tenant=tenant)
    async with program.opened(screen):
        forked = program.runner.fork(run_id, at=at, fork_id=fork_id, tenant=tenant)
        return await drive(screen, program, forked, prompt=not no_prompt)

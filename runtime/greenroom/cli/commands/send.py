import json
from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import InvalidInput


async def send(
    run_id: options.RunId,
    name: Annotated[str, Argument(metavar="NAME", help="The name that the run gives to ctx.receive.")],
    value: Annotated[str, Argument(metavar="JSON", help="The message.")] = "null",
    id: Annotated[str | None, Option(metavar="TEXT", help="A message with this id is delivered only once.")] = None,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Send a message to a run."""
    try:
        data = json.loads(value)
    except ValueError as error:
        raise InvalidInput(f"The message is not JSON ({error}). Put text in double quotes: '\"paid\"'.") from None
    async with existing_store(store) as operations:
        is_new = await operations.send(run_id, name, data, id=id, tenant=tenant)
    Screen(False).write(f"Sent {name} to run {run_id}." if is_new else f"Run {run_id} already has this message.")

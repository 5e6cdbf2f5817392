from typing import Annotated, Literal

from typer import Option

from greenroom.cli import options
from greenroom.cli.driving import result_data, warn_of_unstopped
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.core.journal.protocol import DEFAULT_TENANT


async def cancel(
    run_id: options.RunId,
    reason: Annotated[str, Option(metavar="TEXT", help="Why, for the record.")] = "",
    mode: Annotated[Literal["now", "safe_point", "after_model", "after_tools"], Option(help="When to stop.")] = "now",
    timeout: Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for a safe point.")] = 30,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """End a run for good, wherever it is running."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        result = await operations.cancel(run_id, tenant=tenant, mode=mode, timeout=timeout, reason=reason)
    if as_json:
        screen.write_json(result_data(result))
    elif result.status == "cancelled":
        screen.write(f"Run {run_id} is cancelled.")
        warn_of_unstopped(screen, result)
    else:
        screen.write(f"Run {run_id} had already {result.status}, and is left as it is.")

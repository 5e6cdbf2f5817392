from typing import Annotated

from typer import Option

from greenroom.cli import options
from greenroom.cli.screen import Screen
from greenroom.cli.stopping import stop_requests
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.core.options import check_names


async def dev(
    targets: options.Targets,
    port: options.Port = 8700,
    drain: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long tools get to finish before a reload.")
    ] = 10,
    store: options.Store = None,
    host: options.DevHost = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Serve the console, and reload the program whenever you save a file."""
    from greenroom.cli.dev_server import DevSettings
    from greenroom.cli.reloading import Reloader
    from greenroom.server.access import new_key
    from greenroom.server.serving import listen

    check_names(tenant=tenant)
    screen, settings = Screen(), DevSettings(targets, store, host, address, tenant, drain, new_key())
    with listen("127.0.0.1", port) as listener, stop_requests() as stopping:
        screen.write(f"http://127.0.0.1:{listener.getsockname()[1]}/#token={settings.key}")
        await Reloader(settings, listener, screen).run(stopping)

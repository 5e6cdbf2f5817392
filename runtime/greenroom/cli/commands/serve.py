import os
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from greenroom.cli import options
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.service_log import service_log
from greenroom.cli.stopping import stop_requests
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import InvalidInput


async def serve(
    targets: options.Targets,
    port: options.Port = 8700,
    bind: options.Bind = "127.0.0.1",
    keys: Annotated[
        Path | None, Option(metavar="FILE", help="Lines of 'KEY TENANT'.", show_default="a new token for --tenant")
    ] = None,
    rate: Annotated[int, Option(min=1, metavar="N", help="Requests a minute, for each tenant.")] = 6000,
    max_body: Annotated[int, Option(min=1, metavar="BYTES", help="The largest request body.")] = 1 << 20,
    tracebacks: Annotated[bool, Option("--tracebacks", help="Send the tracebacks of failures to clients.")] = False,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let pages from this origin call the API. Repeatable.")
    ] = None,
    no_worker: Annotated[bool, Option("--no-worker", help="Only queue runs, for other processes to work on.")] = False,
    code_version: options.CodeVersion = None,
    drain: options.Drain = None,
    max_runs: options.MaxRuns = None,
    log_level: options.LogLevel = "info",
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """Serve programs over HTTP, with a console, and work on their runs."""
    from greenroom.server import create_app, serving
    from greenroom.server.access import new_key

    given = _given_keys(keys)
    if given and tenant != DEFAULT_TENANT:
        raise InvalidInput("The keys name the tenants. Leave out --tenant.")
    token = new_key()
    tenants = given or {token: tenant}
    screen, program = Screen(), Program(targets, store, host, address, tenant)
    program.runner = program.runner.elsewhere(
        version=code_version, drain=drain, max_runs=max_runs, worker=False if no_worker else None
    )
    app = create_app(
        program.runner,
        tenants,
        metrics_key=os.environ.get("GREENROOM_METRICS_KEY") or None,
        max_body_bytes=max_body,
        requests_per_minute=rate,
        tracebacks=tracebacks,
        allowed_origins=allow_origin or (),
    )
    with service_log(log_level), stop_requests() as stopping:
        async with program.opened(screen), serving(app, bind=bind, port=port) as url:
            names = ", ".join(program.runner.roots)
            screen.note(f"Serving {names}. The API is described at {url}/docs. Ctrl-C stops.")
            if bind not in ("127.0.0.1", "::1", "localhost"):
                screen.note(
                    "This is plain HTTP. Put a TLS proxy in front of it, or keys cross the network in the clear."
                )
            screen.write(f"{url}/" if given else f"{url}/#token={token}")
            await stopping.wait()
            # HTTP goes on meanwhile, so that open streams see their tools finish.
            await program.drain(screen)


def _given_keys(path: Path | None) -> dict[str, str] | None:
    # Taken out, so that actors and the commands that tools start do not inherit it.
    listed = os.environ.pop("GREENROOM_API_KEYS", None)
    if path and listed is not None:
        raise InvalidInput("Give the keys with --keys or in GREENROOM_API_KEYS, not both.")
    if path is None:
        return None if listed is None else _parse_keys(re.split("[,\n]", listed), "entry", "GREENROOM_API_KEYS")
    try:
        return _parse_keys(path.read_text("utf-8-sig").splitlines(), "line", str(path))
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInput(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}.") from None


def _parse_keys(entries: list[str], unit: str, source: str) -> dict[str, str]:
    """An error names the entry, and never the key in it."""
    from greenroom.server.access import check_key

    tenants: dict[str, str] = {}
    for number, entry in enumerate(entries, 1):
        match entry.strip().split(maxsplit=1):
            case []:
                pass
            case [first, *_] if first.startswith("#"):
                pass
            case [key, _] if key in tenants:
                raise InvalidInput(f"{unit.title()} {number} of {source} repeats a key. Give each tenant its own.")
            case [key, tenant]:
                check_key(key, f"The key on {unit} {number} of {source}")
                tenants[key] = tenant
            case _:
                raise InvalidInput(f"{unit.title()} {number} of {source} must be a key, then its tenant.")
    if not tenants:
        raise InvalidInput(f"{source} has no keys. Write one {unit} of 'KEY TENANT' for each.")
    return tenants

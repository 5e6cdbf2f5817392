import sys
from collections.abc import Awaitable
from typing import Annotated, Any

from rich.text import Text
from typer import Argument

from greenroom.cli import options
from greenroom.cli.exits import ExitCode
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.cli.wording import one_line
from greenroom.components.models.base import ChatModel
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.runner.host import cluster_address
from greenroom.runner.runner import Runner
from greenroom.sandbox.sandbox import Sandbox
from greenroom.schema.errors import GreenroomError

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


async def doctor(
    target: Annotated[
        str | None, Argument(metavar="[TARGET]", help="A program, whose settings are checked and models tried.")
    ] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
) -> ExitCode:
    """Check the store, the cluster, the models' keys and the sandbox, and say how to fix each.

    It changes nothing. Each of the target's models is sent one request of a few tokens.
    """
    from greenroom.cli import checks

    screen, findings = Screen(as_json), []

    def report(subject: str, status: checks.Status, text: str) -> None:
        findings.append({"check": subject, "status": status, "message": text})
        if not as_json:
            screen.results.print(Text.assemble((f"{status:8}", _STYLES[status]), f"{subject:9}", one_line(text)))

    async def check(subject: str, finding: Awaitable[checks.Finding]) -> None:
        try:
            report(subject, *await finding)
        except GreenroomError as error:
            report(subject, "problem", str(error))

    runner: Runner[Any, Any] | None = None
    if target is not None:
        # Importing it would leave a __pycache__.
        caching, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            runner = Program(target, store, host, address, DEFAULT_TENANT).runner
            report("program", "ok", f"{target} loads.")
        except GreenroomError as error:
            report("program", "problem", str(error))
        finally:
            sys.dont_write_bytecode = caching
    parts = list(checks.parts_of(runner)) if runner else []
    await check("store", checks.check_store(runner.location if runner else store))
    cluster = runner.address if runner else address or cluster_address(host, None)
    await check("cluster", checks.check_cluster(cluster))
    # Agents often have equal models, which need one request between them.
    models = {
        (type(model), model.name, endpoint.url, endpoint.account): (model, endpoint)
        for model in parts
        if isinstance(model, ChatModel)
        for endpoint in model.endpoints
    }
    for model, endpoint in models.values():
        await check("model", checks.check_model(model, endpoint))
    if target is not None and runner is None:
        report("model", "note", "The program's models can be tried once it loads.")
    elif not models:
        await check("model", checks.check_keys(runner is not None))
    await check("sandbox", checks.check_sandbox(each for each in parts if isinstance(each, Sandbox)))
    if as_json:
        screen.write_json(findings)
    return ExitCode.FAILED if any(each["status"] == "problem" for each in findings) else ExitCode.COMPLETED

"""The commands that run workers, queue runs for them and list them."""

import asyncio
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Annotated

from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.driving import result_data
from greenroom.cli.exits import ExitCode
from greenroom.cli.parsing import limits_from, piped_text, time_from, value_for, values_from
from greenroom.cli.program import Program, command_line, where_flags
from greenroom.cli.screen import Screen
from greenroom.cli.service_log import service_log
from greenroom.cli.stopping import stop_requests
from greenroom.cli.stored import existing_store
from greenroom.cli.targets import load_function
from greenroom.cli.watching import watch
from greenroom.cli.wording import one_line, prose
from greenroom.core.codec import MAX_VALUE_BYTES
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.observability import collect_metrics

# Wide enough for any row, so that a name is never clipped or split.
_WIDTH = 4096
_STATES = "working", "draining"


async def worker(
    targets: options.Targets,
    code_version: options.CodeVersion = None,
    drain: options.Drain = None,
    max_runs: options.MaxRuns = None,
    score: Annotated[
        list[str] | None, Option(metavar="FUNCTION", help="Score the detached jobs that name it. Repeatable.")
    ] = None,
    metrics_port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="Serve Prometheus metrics here, with no key.")
    ] = None,
    bind: options.Bind = "127.0.0.1",
    log_level: options.LogLevel = "info",
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
) -> None:
    """Work on every run of these programs, in all tenants, until stopped."""
    screen, program = Screen(), Program(targets, store, host, address, DEFAULT_TENANT)
    program.runner = runner = program.runner.elsewhere(version=code_version, drain=drain, max_runs=max_runs)
    scorers = [load_function(each) for each in score or ()]
    with service_log(log_level), stop_requests() as stopping, ExitStack() as cleanup:
        if metrics_port is not None:
            url = cleanup.enter_context(collect_metrics(runner).served(bind, metrics_port))
            screen.note(f"Metrics are at {url}")
        async with program.opened(screen):
            screen.note(f"Working on {', '.join(runner.roots)}. Ctrl-C stops.")
            working = asyncio.create_task(runner.work(scorers=scorers))
            working.add_done_callback(lambda _: stopping.set())
            await stopping.wait()
            await program.drain(screen)
            await working


async def submit(
    root: Annotated[str, Argument(metavar="ROOT", help="The name of an agent or graph that workers serve.")],
    input: Annotated[str, Argument(metavar="INPUT", help="Text, or JSON for a typed root. '-' reads stdin.")],
    session: options.Session = None,
    on_busy: options.OnBusy = "reject",
    run_id: Annotated[str | None, Option(metavar="ID", help="An id used before gives that run again.")] = None,
    values: options.Values = None,
    max_model_calls: options.MaxModelCalls = None,
    max_tool_calls: options.MaxToolCalls = None,
    max_tokens: options.MaxTokens = None,
    max_cost: options.MaxCost = None,
    deadline: options.Deadline = None,
    wait: Annotated[bool, Option("--wait", help="Watch the run until it ends or pauses.")] = False,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Queue a run for a worker, and print its id."""
    screen, entries = Screen(as_json), values_from(values)
    text = piped_text(sys.stdin.buffer.read(MAX_VALUE_BYTES + 1)) if input == "-" else input
    limits = limits_from(model_calls=max_model_calls, tool_calls=max_tool_calls, tokens=max_tokens, cost=max_cost)
    ends = time_from("--deadline", deadline)
    async with existing_store(store) as operations:
        known = (await operations.store.roots()).get(root)
        request = value_for(known.schema, text) if known and known.kind != "agent" else text
        run = operations.submit(
            root,
            request,
            run_id=run_id,
            session=session,
            tenant=tenant,
            values=entries,
            on_busy=on_busy,
            limits=limits,
            deadline=ends,
        )
        await run.recorded()
        if not any(root in each.roots and not each.draining for each in await operations.workers()):
            screen.note(f"No worker serves {root} just now, so the run waits for one.")
        if not wait:
            screen.write_json({"run_id": run.id}) if as_json else screen.write(run.id)
            return ExitCode.COMPLETED
        result = await watch(screen, run)
    if as_json:
        screen.write_json(result_data(result))
    elif result.status == "completed":
        screen.write(prose(result.output, indent=2))
    elif result.status == "paused":
        inbox = command_line("inbox", [], where_flags(tenant, store=store))
        screen.write(f"Run {run.id} is paused. See what it asks with: {inbox}")
    else:
        screen.error(str(result.error))
    return ExitCode[result.status.upper()]


async def workers(as_json: options.Json = False, store: options.Store = None) -> None:
    """List the live workers, and the versions that unfinished runs still need."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        alive, needed = await operations.workers(), await operations.versions()
    if as_json:
        screen.write_json({"workers": alive, "versions": needed})
        return
    rows = [
        (each.name, ", ".join(each.roots), each.version, f"{each.running}/{each.max_runs}", _STATES[each.draining])
        for each in alive
    ]
    if rows:
        _print_table(screen, ("WORKER", "ROOTS", "VERSION", "RUNS", "STATE"), rows)
    else:
        screen.note("No workers.")
    if needed:
        screen.results.print()
        versions = [(each.root, each.version, f"{each.runs:,}") for each in needed]
        _print_table(screen, ("ROOT", "VERSION", "UNFINISHED RUNS"), versions)


def _print_table(screen: Screen, headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> None:
    table = Table(*headings, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*(Text(one_line(cell or "-", _WIDTH)) for cell in row))
    screen.results.width = _WIDTH
    screen.results.print(table)

import sys
from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.driving import drive
from greenroom.cli.exits import ExitCode
from greenroom.cli.parsing import attachment, input_for, limits_from, piped_text, time_from, values_from
from greenroom.cli.program import Program
from greenroom.cli.screen import Screen
from greenroom.core.codec import MAX_VALUE_BYTES
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import InvalidInput
from greenroom.schema.messages import Message


async def run(
    target: options.Target,
    input: Annotated[str, Argument(metavar="INPUT", help="Text, or JSON for a typed root. '-' reads stdin.")],
    attach: options.Attach = None,
    session: options.Session = None,
    on_busy: options.OnBusy = "reject",
    run_id: Annotated[str | None, Option(metavar="ID", help="An id used before gives that run again.")] = None,
    values: options.Values = None,
    max_model_calls: options.MaxModelCalls = None,
    max_tool_calls: options.MaxToolCalls = None,
    max_tokens: options.MaxTokens = None,
    max_cost: options.MaxCost = None,
    deadline: options.Deadline = None,
    no_prompt: options.NoPrompt = False,
    as_json: options.Json = False,
    store: options.Store = None,
    host: options.Host = None,
    address: options.Address = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> ExitCode:
    """Start a run, and watch it until it ends or pauses."""
    screen, program = Screen(as_json), Program(target, store, host, address, tenant)
    text = piped_text(sys.stdin.buffer.read(MAX_VALUE_BYTES + 1)) if input == "-" else input
    request, entries = input_for(program.runner.root, text), values_from(values)
    if attach:
        if program.runner.root.kind != "agent":
            raise InvalidInput(
                f"--attach is for agents. Give {program.runner.root.name!r} the file's name in its input."
            )
        request = Message.user(text, *map(attachment, attach))
    limits = limits_from(model_calls=max_model_calls, tool_calls=max_tool_calls, tokens=max_tokens, cost=max_cost)
    ends = time_from("--deadline", deadline)
    async with program.opened(screen):
        started = program.runner.run(
            request,
            run_id=run_id,
            session=session,
            tenant=tenant,
            values=entries,
            on_busy=on_busy,
            limits=limits,
            deadline=ends,
        )
        return await drive(screen, program, started, prompt=not no_prompt)

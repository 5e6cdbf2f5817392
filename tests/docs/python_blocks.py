"""Running Python blocks, and the model that they talk to."""

import ast
import asyncio
import inspect

from pages import ROOT, Block

from greenroom.testing import call

FIRST_CALLS = {
    "Refund": call("clerk", request="Pay back A-1042"),
    "Pay back": call("refund", order_id="A-1042", amount=40),
    "Study": call("write_file", path="report.md", content="Tea."),
    "Look up": call("lookup", order_id="A-1"),
}


def reply(messages):
    last = messages[-1]
    calls = [each for start, each in FIRST_CALLS.items() if last.role == "user" and last.text.startswith(start)]
    return calls or "Done."


def execute(sources, names):
    """Run blocks and plain source one after another, with `await` allowed at the top level."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop:
        for source in sources:
            if inspect.iscoroutine(running := eval(_compiled(source), names)):
                loop.run(running)


def _compiled(source):
    name = "preludes"
    if isinstance(source, Block):
        # Padded, so that a traceback has the page's line numbers.
        source, name = "\n" * source.line + source.text, ROOT / source.page
    return compile(source, name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

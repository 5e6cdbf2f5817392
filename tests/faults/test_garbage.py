"""A finished run's memory is freed at once. An actor collects cycles rarely, so it would hold those of many runs."""

import gc
from collections.abc import AsyncIterator

import pytest

from greenroom import Agent, Approve, Callback, Chain, Context, DeepAgent, Runner, tool
from greenroom.agents.middleware import Middleware, Redact
from greenroom.testing import ScriptedModel, call
from support import call_then_report


async def echo(text: str) -> str:
    return text


async def fail(text: str) -> str:
    raise ValueError(text)


async def nap(text: str, ctx: Context) -> str:
    await ctx.sleep(0.001)
    return await ctx.step("echo", echo, text)


async def relay(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk


class Wrapper(Middleware):
    async def wrap_model(self, request, call_next, ctx):
        return await call_next(request)

    async def wrap_tool(self, use, call_next, ctx):
        return await call_next()


class Listener(Callback):
    async def on_stream_out(self, info, chunks):
        async for _ in chunks:
            pass


def calling(name, kind=Agent, arguments=None, **options):
    return kind("clerk", ScriptedModel(call_then_report(call(name, **arguments or {"text": "hi"}))), **options)


helper = Agent("helper", ScriptedModel(lambda _: "Done."))
PROGRAMS = {
    "tool": calling("echo", tools=[echo]),
    "failing tool": calling("fail", tools=[fail]),
    "approval": calling("echo", tools=[tool(echo, approval=True)]),
    "wait": calling("nap", tools=[nap]),
    "middleware": calling("echo", tools=[echo], middleware=[Wrapper(), Redact(r"\d{16}")]),
    "sub-agent": calling("helper", arguments={"request": "hi"}, tools=[helper.as_tool()]),
    "files": calling("write_file", DeepAgent, {"path": "a.txt", "content": "hi"}),
    "streams": Chain(str, str).then(relay, idempotent=True).then(relay, idempotent=True).compile(),
}


@pytest.mark.parametrize("callbacks", [None, [Listener()]], ids=["unwatched", "watched"])
@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_finished_run_leaves_no_cycles(name, callbacks, store):
    async def converse(session):
        result = await runner.run("go", session=session)
        if result.interrupts:
            result = await runner.resume(result.run_id, {result.interrupts[0].id: Approve()})
        assert result.status == "completed"

    async with Runner(PROGRAMS[name], store=store, host="local", callbacks=callbacks) as runner:
        await converse("first")
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            for session in "second", "second", None:
                await converse(session)
            gc.collect()
            left = {type(each).__qualname__ for each in gc.garbage if type(each).__module__.startswith("greenroom")}
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert left == set()

"""What an operator is told: notices of interrupts, log lines, live spans and gauges, and probes."""

import asyncio
import json
import logging
import sqlite3
from contextlib import closing

import aiohttp
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from greenroom import Agent, Approve, Callback, Limits, Runner, tool
from greenroom.observability import collect_metrics, export_traces
from greenroom.runner.client import notifier
from greenroom.server import create_app, serving
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until

local = pytest.mark.parametrize("host", ["local"], indirect=True)
KEY = "acme-key-0123456789"


@tool(approval=True)
def refund() -> str:
    """Refund an order."""
    return "paid"


def desk(*calls, tools=(refund,)):
    clerk = Agent("clerk", ScriptedModel(call_then_report(*calls)), tools=tools, description="Pays.")
    return Agent("lead", ScriptedModel(call_then_report(call("clerk", request="Pay"))), tools=[clerk.as_tool()])


def exported(runner):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    export_traces(runner, provider)
    return provider.get_tracer("test"), exporter


@local
async def test_a_runners_limits_are_the_budget_of_each_run_that_has_none(runner_for):
    async with runner_for(desk(call("look"), tools=[]), limits=Limits(model_calls=2)) as runner:
        stopped = await runner.run("Hi")
        assert stopped.error.code == "limit"
        assert [item.result.status async for item in runner.map(["Hi"], job_id="j")] == ["failed"]
        assert (await runner.run("Hi", limits=Limits())).status == "completed"
        assert (await runner.resume(stopped.run_id, limits=Limits(model_calls=9))).status == "completed"


async def test_each_interrupt_is_told_once_among_runners_even_if_answered_at_once(location, monkeypatch):
    monkeypatch.setattr(notifier, "SWEEP_SECONDS", 0.01)
    told, raised = [], []

    def tell(interrupt, tenant):
        told.append((interrupt.id, tenant))

    async def approve_one_by_one(runner):
        result = await runner.run("Hi", tenant="acme")
        raised.extend((each.id, "acme") for each in result.interrupts)
        while result.interrupts:
            result = await runner.resume(result.run_id, {result.interrupts[0].id: Approve()}, tenant="acme")

    one = Runner(desk(call("refund"), call("refund")), host="local", store=location, on_interrupt=tell)
    async with one, one.elsewhere() as other:
        await asyncio.gather(*map(approve_one_by_one, [one, other] * 5))
    assert sorted(told) == sorted(raised) and len(told) == 20


@pytest.mark.parametrize("fault", ["raises", "is cut off"])
async def test_an_interrupt_is_told_again_if_its_handler_did_not_finish(store, fault, monkeypatch):
    monkeypatch.setattr(notifier, "CLOSE_SECONDS", 0.01)
    told = []

    async def unreliable(interrupt):
        told.append(interrupt)
        raise await asyncio.Future() if fault == "is cut off" else OSError("no mail")

    async with Runner(desk(call("refund")), host="local", store=store, on_interrupt=unreliable) as runner:
        (interrupt,) = (await runner.run("Hi")).interrupts
        await until(lambda: told)
    with closing(sqlite3.connect(store)) as database, database:
        database.execute("UPDATE interrupts SET notified = notified - 60")  # The claim lapses.
    async with Runner(desk(call("refund")), host="local", store=store, on_interrupt=told.append):
        await until(lambda: len(told) == 2, 20)
    assert told == [interrupt] * 2


async def test_on_pause_is_called_once_for_each_approval_and_every_start_is_closed(runner_for, effects):
    class Count(Callback):
        async def on_start(self, info, input):
            effects.add("open")

        async def on_end(self, info, output, started):
            effects.add("close")

        async def on_suspend(self, info, started):
            effects.add("close")

        async def on_pause(self, info, interrupts, started):
            effects.add(f"{info.name} {len(interrupts)}")

    async with runner_for(desk(call("refund"), call("refund")), callbacks=[Count()]) as runner:
        result = await runner.run("Hi")
        while result.interrupts:
            result = await runner.resume(result.run_id, {result.interrupts[0].id: Approve()})
    assert [each for each in effects.all() if each not in ("open", "close")] == ["clerk 2"]
    assert effects.count("open") == effects.count("close")


@local
async def test_each_ending_and_each_crash_is_one_line_of_json(runner_for, caplog):
    caplog.set_level(logging.INFO, "greenroom.runs")
    entered = asyncio.Event()

    async def wait() -> str:
        """Wait."""
        entered.set()
        return await asyncio.Future()

    def script(messages):
        return {"fail": RuntimeError("down"), "wait": call("wait")}.get(messages[0].text, "ok")

    async with runner_for(Agent("a", ScriptedModel(script), tools=[wait])) as runner:
        await runner.run("hi", run_id="good", session="s")
        await runner.run("fail", run_id="bad")
        run = runner.run("wait", run_id="cut")
        await entered.wait()
        workers = runner.link("default", "cut")._host._workers.values()
        next(each for each in workers if each._placement.role == "tools").abort()
        await run
        await run.cancel()
    lines = [json.loads(each.getMessage()) for each in caplog.records if each.name == "greenroom.runs"]
    assert [each["event"] for each in lines] == [
        *("run_completed", "run_failed", "actor_crashed", "run_paused", "run_cancelled")
    ]
    assert lines[0].items() >= {"run_id": "good", "session": "s", "root": "a", "tenant": "default"}.items()
    assert "down" in lines[1]["reason"] and lines[2]["runs"] == [{"tenant": "default", "run_id": "cut"}]


@local
async def test_a_run_that_changes_hands_is_logged_and_no_step_is_counted_twice(runner_for, caplog):
    caplog.set_level(logging.INFO, "greenroom.runs")
    entered = asyncio.Event()

    @tool(idempotent=True)
    async def wait() -> None:
        """Wait, the first time."""
        if not entered.is_set():
            entered.set()
            await asyncio.Future()

    first, second = (runner_for(desk(call("wait"), tools=[wait]), drain=0) for _ in range(2))
    counts = [collect_metrics(each).registry.get_sample_value for each in (first, second)]
    async with first:
        await first.run("Hi", run_id="r").recorded()
        await entered.wait()
    async with second:
        await second.resume("r")
    assert [value("greenroom_model_calls_total", {"outcome": "done"}) for value in counts] == [2, 2]
    events = [each.fields["event"] for each in caplog.records if each.name == "greenroom.runs"]
    assert events == ["run_taken_over", "run_completed"]


async def test_spans_usage_and_gauges_appear_while_a_run_works(location):
    go = asyncio.Event()

    async def wait() -> bool:
        """Wait."""
        return await go.wait()

    def script(messages):
        return call_then_report(call(messages[0].text))(messages)

    runner = Runner(Agent("a", ScriptedModel(script), tools=[wait, refund]), host="local", store=location)
    (_, exporter), value = exported(runner), collect_metrics(runner).registry.get_sample_value
    async with runner:
        run = runner.run("wait", session="s")
        await until(lambda: value("greenroom_tokens_total", {"type": "input"}), 20)
        await until(exporter.get_finished_spans, 20)
        assert [span.attributes["gen_ai.operation.name"] for span in exporter.get_finished_spans()] == ["chat"]
        live = (await runner.summary(run.id)).usage
        assert live.model_calls == 1 and live == await runner.usage() == (await runner.runs())[0].usage
        queued = runner.run("wait", session="s", on_busy="queue")
        await runner.run("refund")
        await until(lambda: all(value(f"greenroom_runs_{each}") == 1 for each in ("queued", "running", "paused")), 20)
        go.set()
        await asyncio.gather(run, queued)
    assert value("greenroom_model_calls_total", {"outcome": "done"}) == 5
    assert value("greenroom_runs_running") == 0


async def test_a_run_joins_its_callers_trace_and_a_tools_spans_join_the_runs(runner_for):
    def look() -> str:
        """Open a span, and say where it went."""
        with TracerProvider(shutdown_on_exit=False).get_tracer("tool").start_as_current_span("query") as span:
            return f"{span.context.trace_id} {span.parent.span_id}"

    runner = runner_for(desk(call("look"), tools=[look]))
    tracer, exporter = exported(runner)
    async with runner:
        with tracer.start_as_current_span("request") as request:
            result = await runner.run("Hi")
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert {span.context.trace_id for span in exporter.get_finished_spans()} == {request.context.trace_id}
    assert spans["invoke_agent lead"].parent.span_id == request.context.span_id
    assert result.output == f"{request.context.trace_id} {spans['execute_tool look'].context.span_id}"


@local
async def test_a_tools_spans_join_the_caller_when_the_run_has_none(runner_for):
    def look() -> int:
        """Say which span this is in."""
        return trace.get_current_span().get_span_context().span_id

    async with runner_for(desk(call("look"), tools=[look])) as runner:
        with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("request") as request:
            assert (await runner.run("Hi")).output == str(request.context.span_id)


@local
@pytest.mark.parametrize(("flags", "traces"), [("01", {0xAB}), ("00", set())])
async def test_a_traceparent_header_decides_a_runs_trace_and_its_sampling(runner_for, flags, traces):
    runner = runner_for(desk(call("refund")))
    _, exporter = exported(runner)
    headers = {"Authorization": f"Bearer {KEY}", "traceparent": f"00-{0xAB:032x}-{0xCD:016x}-{flags}"}
    async with serving(create_app(runner, {KEY: "acme"})) as url, aiohttp.ClientSession(headers=headers) as http:
        await http.post(f"{url}/api/runs", json={"input": "Hi", "run_id": "r"}, raise_for_status=True)
        await runner.attach("r", tenant="acme")
    assert {span.context.trace_id for span in exporter.get_finished_spans()} == traces


@local
@pytest.mark.parametrize("cause", ["no store", "draining"])
async def test_a_server_can_be_alive_but_not_ready(runner_for, cause):
    async def statuses():
        return [(await http.get(f"{url}/{path}")).status for path in ("healthz", "readyz")]

    runner = runner_for(desk())
    async with serving(create_app(runner, {KEY: "acme"})) as url, aiohttp.ClientSession() as http:
        assert await statuses() == [200, 200]
        await (runner.drain() if cause == "draining" else runner.store.close())
        assert await statuses() == [200, 503]

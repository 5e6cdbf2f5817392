import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import StatusCode
from prometheus_client.parser import text_string_to_metric_families

from greenroom import Agent, Approve, Chain, Context, Failover, OpenAIChat, tool
from greenroom.observability import collect_metrics, export_traces, metrics_text
from greenroom.runner.client.monitor import Observer
from greenroom.schema.errors import DefinitionError
from greenroom.testing import HttpError, ScriptedModel, ScriptedServer, call
from support import until

local = pytest.mark.parametrize("host", ["local"], indirect=True)


def desk(approval=False):
    @tool(approval=approval)
    def refund(order: str) -> str:
        """Refund an order."""
        raise ValueError(f"No order {order}")

    clerk = Agent("clerk", ScriptedModel(call("refund", order="SECRET"), "SECRET"), tools=[refund], description="Pays.")
    return Agent("lead", ScriptedModel(call("clerk", request="SECRET"), "Done, SECRET."), tools=[clerk.as_tool()])


def traced(runner, exporter, sampler=None, **options):
    provider = TracerProvider(sampler, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    export_traces(runner, provider, **options)
    return runner


def total(runner, name, **labels):
    samples = [each for family in text_string_to_metric_families(metrics_text(runner)) for each in family.samples]
    return sum(s.value for s in samples if s.name == f"greenroom_{name}" and labels.items() <= s.labels.items())


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


async def test_a_nested_run_is_one_trace_across_actors_and_a_resume(runner_for, exporter, store):
    async with traced(runner_for(desk(approval=True)), exporter) as runner:
        paused = await runner.run("SECRET", run_id="r", session="s")
    async with traced(runner_for(desk(approval=True), host="local"), exporter) as runner:
        await runner.resume("r", {paused.interrupts[0].id: Approve()})

    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}

    def path(span):
        return [*(path(spans[span.parent.span_id]) if span.parent else []), span.name]

    assert len({span.context.trace_id for span in spans.values()}) == 1
    (root,) = (span for span in spans.values() if span.parent is None)
    assert root.attributes["greenroom.outcome"] == "paused"
    (refund,) = (span for span in spans.values() if span.name == "execute_tool refund")
    assert path(refund) == [*["invoke_agent lead"] * 2, "execute_tool clerk", "invoke_agent clerk", refund.name]
    assert [span for span in spans.values() if span.status.status_code is StatusCode.ERROR] == [refund]
    assert sum(span.attributes["gen_ai.operation.name"] == "chat" for span in spans.values()) == 4
    for span in spans.values():
        assert span.attributes["gen_ai.conversation.id"] == "s"
        assert "SECRET" not in span.to_json()
        if span.name != root.name:
            parent = spans[span.parent.span_id]
            assert parent.start_time <= span.start_time <= span.end_time <= parent.end_time


@local
async def test_a_chat_span_follows_the_conventions(runner_for, exporter):
    with ScriptedServer("Hello there.") as server:
        agent = Agent("lead", OpenAIChat("small", base_url=server.url))
        async with traced(runner_for(agent), exporter, content=True) as runner:
            result = await runner.run("Hi")
    chat, _ = exporter.get_finished_spans()
    assert (chat.name, chat.attributes["gen_ai.provider.name"]) == ("chat small", "openai")
    assert chat.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert chat.attributes["gen_ai.usage.output_tokens"] == result.usage.output_tokens > 0
    assert json.loads(chat.attributes["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Hello there."


@local
async def test_spans_hold_only_text_that_an_exporter_can_encode(runner_for, exporter):
    def read() -> str:
        """Fail on a name as os.listdir would give it."""
        raise ValueError("caf\udce9")

    agent = Agent("lead", ScriptedModel(call("read"), "caf\udce9"), tools=[read])
    async with traced(runner_for(agent), exporter, content=True) as runner:
        await runner.run("Hi")
    spans = exporter.get_finished_spans()
    texts = [str(each) for span in spans for each in (span.name, span.status.description, *span.attributes.values())]
    assert b"caf" in "".join(texts).encode()


@local
async def test_sampling_keeps_or_drops_a_resumed_run_whole(runner_for, exporter):
    async with traced(runner_for(desk(approval=True)), exporter, ParentBasedTraceIdRatio(0.5)) as runner:
        for number in range(30):
            paused = await runner.run("Hi", run_id=str(number))
            await runner.resume(str(number), {paused.interrupts[0].id: Approve()})
    roots = [span.attributes for span in exporter.get_finished_spans() if span.name == "invoke_agent lead"]
    kept = [{each["greenroom.run.id"] for each in roots if each["greenroom.outcome"] == o} for o in ("paused", "done")]
    assert kept[0] == kept[1] and 0 < len(kept[0]) < 30


@local
async def test_metrics_count_work_once_and_name_nothing(runner_for):
    async with runner_for(desk()) as runner:
        collect_metrics(runner)
        result = await runner.run("Hi", run_id="r")
        await until(lambda: total(runner, "runs_total"))
        await runner.run("Hi", run_id="r")
        await runner.attach("r")
        fork = await runner.fork("r", at=result.cursor - 3)
    assert total(runner, "runs_total", status="completed") == total(runner, "run_duration_seconds_count") == 2
    assert total(runner, "model_calls_total", outcome="done") == 5
    assert total(runner, "tokens_total", type="input") == (result.usage + fork.usage).input_tokens
    assert total(runner, "tool_calls_total") == 2
    assert total(runner, "errors_total", kind="tool", code="step_failed") == 1
    assert "refund" not in metrics_text(runner)


@local
async def test_made_up_tools_add_no_labels_and_a_broken_observer_harms_nothing(runner_for, exporter):
    runner = runner_for(Agent("lead", ScriptedModel([call("made"), call("up")], RuntimeError("down"))))
    broken = Observer()
    broken.see = lambda new: 1 / 0
    runner.observe(broken)
    collect_metrics(runner, names=True)
    async with traced(runner, exporter, content=True):
        await runner.run("Hi")
    assert total(runner, "tool_calls_total", tool="(refused)") == 2
    assert total(runner, "runs_total", status="failed") == total(runner, "errors_total", kind="model") == 1
    assert "down" in exporter.get_finished_spans()[-1].status.description
    with pytest.raises(DefinitionError, match="already exported"):
        export_traces(runner)


async def test_a_backups_tokens_count_under_its_own_name(runner_for):
    exporter = InMemorySpanExporter()
    with ScriptedServer(HttpError(400)) as dead, ScriptedServer("Hello.") as alive:
        failover = Failover(OpenAIChat("backup", base_url=alive.url))
        runner = traced(runner_for(Agent("a", OpenAIChat("dead", base_url=dead.url), middleware=[failover])), exporter)
        collect_metrics(runner, names=True)
        async with runner:
            result = await runner.run("Hi")
    assert total(runner, "tokens_total", model="backup") == result.usage.tokens > 0
    assert total(runner, "tokens_total", model="dead") == 0
    (chat,) = [span for span in exporter.get_finished_spans() if span.name == "chat dead"]
    assert chat.attributes["gen_ai.response.model"] == "backup"


@local
async def test_a_child_is_in_its_parents_trace_and_a_wait_is_an_event(runner_for, exporter):
    async def nap(_: str, ctx: Context) -> None:
        await ctx.sleep(0)

    sleeper = Chain(name="sleeper").then(nap).compile()

    async def delegate(_: str, ctx: Context) -> None:
        await (await ctx.spawn(sleeper, "")).result()

    async with traced(runner_for(Chain(name="top").then(delegate).compile()), exporter) as runner:
        await runner.run("", run_id="r")
    spans = exporter.get_finished_spans()
    by_id = {each.context.span_id: each for each in spans}
    child = next(each for each in spans if each.name == "invoke_workflow sleeper")
    assert len({each.context.trace_id for each in spans}) == 1
    assert (by_id[child.parent.span_id].name, child.attributes["greenroom.run.parent"]) == ("node delegate", "r")
    assert [[*event.attributes] for each in spans if each.name == "node nap" for event in each.events] == [
        ["greenroom.wait.until"]
    ]

"""A request that the model refuses as too long."""

import pytest

from greenroom import Agent, Message, OpenAIChat, Runner, Summarize
from greenroom.testing import Finish, HttpError, ScriptedServer, call

WINDOW = 3000


def read() -> str:
    """Read a page."""
    return "page " * 400


def size_of(messages):
    return sum(len(each.text) + sum(len(result.text) for result in each.tool_results) for each in messages) // 4


class Provider:
    """Calls `read` a number of times, writes summaries, and refuses what is over its window."""

    def __init__(self, pages, *, names_window=True, tokens_per_token=1, reserved=0):
        self.pages, self.refusals = pages, 0
        self._names_window, self._density, self._reserved = names_window, tokens_per_token, reserved

    def __call__(self, messages):
        if size_of(messages) * self._density + self._reserved > WINDOW:
            self.refusals += 1
            named = f"This model's maximum context length is {WINDOW} tokens."
            return HttpError(400, named if self._names_window else "Your input exceeds the context window.")
        if "Transcript:" in messages[-1].text:
            return "Some pages were read."
        self.pages -= 1
        return call("read") if self.pages >= 0 else "Done."


def reader(server, *middleware, tools=(read,), **settings):
    model = OpenAIChat("m", base_url=server.url, **settings)
    return Agent("a", model, tools=tools, middleware=middleware, max_iterations=99)


@pytest.mark.parametrize("density", [1, 3])
@pytest.mark.parametrize("names_window", [True, False])
async def test_a_refused_history_is_summarised_and_the_run_goes_on(names_window, density, runner_for):
    with ScriptedServer(provider := Provider(25, names_window=names_window, tokens_per_token=density)) as server:
        async with runner_for(reader(server, Summarize())) as runner:
            assert (await runner.run("Read it all.", session="s")).output == "Done."
            assert 1 <= provider.refusals <= 3
            history = await runner.history("s")
    assert history[0].text == "Read it all." and size_of(history) * density < WINDOW


async def test_a_named_window_holds_for_later_runs(store):
    with ScriptedServer(provider := Provider(12)) as server:
        async with Runner(reader(server, Summarize()), host="local", store=store) as runner:
            for _ in range(3):
                provider.pages = 12
                assert (await runner.run("Read it all.")).output == "Done."
    assert provider.refusals == 1


async def test_the_longest_reply_is_set_aside(runner_for):
    with ScriptedServer(provider := Provider(12, reserved=1500)) as server:
        async with runner_for(reader(server, Summarize(context_tokens=WINDOW), max_tokens=1500)) as runner:
            assert (await runner.run("Read it all.")).output == "Done."
    assert provider.refusals == 0


async def test_a_summary_is_asked_to_fit_in_a_reply(runner_for):
    with ScriptedServer(Provider(7)) as server:
        async with runner_for(reader(server, Summarize(), max_tokens=100)) as runner:
            await runner.run("Read it all.")
    assert any("at most 50 words" in request.messages[0].text for request in server.requests)


async def test_a_resume_does_not_send_the_refused_request_again(runner_for):
    provider, outages = Provider(7), [HttpError(400, "Try later.")]

    def decide(messages):
        return outages.pop() if outages and any("Summary of" in each.text for each in messages) else provider(messages)

    with ScriptedServer(decide) as server:
        async with runner_for(reader(server, Summarize())) as runner:
            failed = await runner.run("Read it all.")
            assert "Try later." in failed.error.message
            assert (await runner.resume(failed.run_id)).output == "Done."
    assert provider.refusals == 1


@pytest.mark.parametrize("middleware", [[], [Summarize()]])
async def test_what_no_summary_can_shorten_fails_at_once(middleware, runner_for):
    with ScriptedServer(provider := Provider(0)) as server:
        async with runner_for(reader(server, *middleware)) as runner:
            assert (await runner.run("word " * 5000)).error.code == "context_overflow"
    assert provider.refusals == 1


async def test_a_summary_that_is_cut_off_is_used_as_far_as_it_got(runner_for):
    def script(messages):
        return ["The notes beg", Finish("length")] if "Transcript:" in messages[-1].text else "Done."

    with ScriptedServer(script) as server:
        async with runner_for(reader(server, Summarize(context_tokens=1000))) as runner:
            result = await runner.run(
                [Message.assistant("old " * 600), Message.assistant("old " * 200), Message.user("Next?")], session="s"
            )
            assert result.output == "Done." and (await runner.history("s"))[0].text.endswith("The notes beg")

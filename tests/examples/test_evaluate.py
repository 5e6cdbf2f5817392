from importlib import import_module
from pathlib import Path

from greenroom import OpenAIChat
from greenroom.testing import ScriptedServer

REPORT = """\
12 scored, 0 unscored, 0 failed
power   mean 1.00  pass@4 1.00  pass^4 1.00
primes  mean 0.00  pass@4 0.00  pass^4 0.00
sum     mean 1.00  pass@4 1.00  pass^4 1.00
all     mean 0.67  pass@4 0.67  pass^4 0.67  stderr 0.33
Model calls so far: 72 to solve, {} to judge.
"""


async def test_after_a_change_to_the_judges_prompt_only_the_judge_is_paid_again(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = import_module("evaluate")
    with ScriptedServer(example.understudy) as server:
        monkeypatch.setattr(example, "choose_model", lambda _: OpenAIChat("any", base_url=server.url))
        monkeypatch.setattr(example, "HOST", "local")
        for prompt, judged in (example.JUDGE, 12), (example.JUDGE, 12), ("Be strict.", 24):
            await example.main(prompt)
            assert (capsys.readouterr().out, len(server.requests)) == (REPORT.format(judged), 72 + judged)
    assert {request.body["messages"][0]["content"] for request in server.requests[84:]} == {"Be strict."}

from pages import runs

from greenroom import Agent, Skills
from greenroom.testing import ScriptedModel, call
from support import call_then_report


@runs("docs/middleware.md", block="name: refunds")
async def test_an_agent_loads_the_skill(block, tmp_path):
    (tmp_path / "SKILL.md").write_text(block.text)
    model = ScriptedModel(call_then_report(call("load_skill", name="refunds")))
    answer = await Agent("clerk", model, middleware=[Skills(tmp_path)]).invoke("Refund A-1042")
    assert block.text.splitlines()[-1] in answer

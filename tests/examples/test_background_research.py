import runpy
from pathlib import Path

import pytest

from greenroom.testing import check_crashes

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_lead_and_its_researchers_survive_a_crash_at_every_record(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "background_research.py"))
    module = example["buy_report"].function.__globals__
    # The check skips a sleep only once nothing else can move, so the order of things does not depend on speed.
    module["SURVEY_SECONDS"] = 86_400
    report = await check_crashes(example["lead"], "Should we?", effects=module["SALES"])
    assert report, report
    assert not any(crash.unknown_outcomes for crash in report.crashes)
    for finding in "Only the old town matters.", "tea sales grow", "replies on rivals":
        assert finding in report.undisturbed.output

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def no_real_model(monkeypatch):
    for name in [each for each in os.environ if each.startswith("OPENAI_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def python(tmp_path):
    """What Python prints, when run in an empty folder."""
    return lambda *arguments, typed="": subprocess.check_output(
        [sys.executable, *arguments], input=typed, cwd=tmp_path, text=True
    )


@pytest.fixture
def example(python):
    return lambda name, *arguments, typed="": python(EXAMPLES / name, *arguments, typed=typed)

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "mcp_tools.py"


@pytest.mark.slow
def test_the_order_waits_for_approval(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    shown = subprocess.check_output([sys.executable, EXAMPLE], input="yes", cwd=tmp_path, env=environment, text=True)
    assert shown.count("Type yes") == 1 and "Ordered 4 bags of flour." in shown

import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "ask_the_docs.py"


def test_it_quotes_a_passage_on_the_subject(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    command = [sys.executable, EXAMPLE, "row-level security policies for a PostgreSQL role"]
    answer = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).partition("\nFrom ")[2]

    assert ".md:" in answer.splitlines()[0] and "role" in answer

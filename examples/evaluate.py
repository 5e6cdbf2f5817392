"""Evaluate a solver that has a sandbox, against a simulated user and a judge, with four samples of each task.

python examples/evaluate.py
python examples/evaluate.py "Reply YES only if the given answer is the expected number, with no other words."

The second run changes the judge's prompt, so only the judge is paid again.
"""

import asyncio
import sys
from collections.abc import Sequence

from greenroom import Agent, BaseAgent, Context, Message, Result, Runner, Sandbox
from greenroom.testing import Reply, call
from models import HOST, choose_model

TASKS = [
    {"id": "sum", "input": "You want the sum of the whole numbers from 1 to N. N is 100.", "answer": "5050"},
    {"id": "power", "input": "You want 2 to the power of N. N is 20.", "answer": "1048576"},
    {"id": "primes", "input": "You want the count of primes below N. N is 50.", "answer": "15"},
]
USER = (
    "You play a person who asks an assistant for help. Say what you want, but give the value of N only when asked. "
    "Once you have an answer, reply DONE."
)
JUDGE = "Reply YES if the given answer agrees with the expected one, and otherwise NO."
MAX_TURNS = 4


class Simulation(BaseAgent):
    """A user who was given the task talks with the solver. The output is the solver's last reply."""

    async def run(self, messages: Sequence[Message], ctx: Context) -> str:
        user, solver = (agent.chat() for agent in self.subagents)
        said, answer = await user.send(messages), ""
        for _ in range(MAX_TURNS):
            answer = await solver.send(said)
            if "DONE" in (said := await user.send(answer)):
                break
        return answer


async def main(judge_prompt: str) -> None:
    model = choose_model(understudy)
    user = Agent("user", model, instruction=USER)
    solver = Agent("solver", model, instruction="Ask for what is missing, then compute.", tools=[Sandbox().python])
    judge = Agent("judge", model, instruction=judge_prompt)

    async def correct(row: dict[str, str], result: Result[str]) -> bool:
        return "YES" in await judge.invoke(f"Expected: {row['answer']}\nGiven: {result.output}")

    async with Runner(Simulation("simulation", subagents=[user, solver]), host=HOST) as runner:
        job = runner.map(TASKS, job_id="sums", key=lambda row: row["id"], template="{input}", samples=4, score=correct)
        async for item in job:
            if error := item.result.error or item.score_error:
                print(f"Sample {item.sample} of {item.key} has no score: {error.message}")
        report = await runner.report("sums", by="id")

    print(f"{report.scored} scored, {report.unscored} unscored, {report.failed} failed")
    for name, group in {**report.groups, "all": report}.items():
        if score := group.scores.get("score"):
            k, spread = max(score.pass_at), "" if score.stderr is None else f"  stderr {score.stderr:.2f}"
            passes = f"pass@{k} {score.pass_at[k]:.2f}  pass^{k} {score.pass_all[k]:.2f}"
            print(f"{name:8}mean {score.mean:.2f}  {passes}{spread}")
    print(f"Model calls so far: {report.usage.model_calls} to solve, {report.scoring_usage.model_calls} to judge.")


def understudy(messages: Sequence[Message]) -> Reply:
    """All three parts, for when there is no real model. Its solver takes 1 for a prime."""
    first, last = messages[1].text, messages[-1]
    if first.startswith("Expected:"):
        expected, given = (line.partition(": ")[2] for line in first.splitlines())
        return "YES" if expected in given else "NO"
    if messages[0].text == USER:
        wish, value = first.removeprefix("You").split(". ")
        return f"I{wish}." if len(messages) == 2 else value if last.text.endswith("?") else "DONE"
    if last.role == "tool":
        return f"It is {last.tool_results[0].text.strip()}."
    if len(messages) == 2:
        return "What is N?"
    formulas = {
        "sum": "sum(range(N + 1))",
        "power": "2 ** N",
        "primes": "sum(all(n % d for d in range(2, n)) for n in range(1, N))",
    }
    formula = next(code for word, code in formulas.items() if word in first)
    return call("python", code=f"N = {last.text.split()[-1].rstrip('.')}\nprint({formula})")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else JUDGE))

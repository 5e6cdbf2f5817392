"""Agents and their middleware. Each model decides from its messages alone, so any restart of it agrees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.simulation.functions import act_in_step, effect
from benchmarks.simulation.parts import Maker, Part, Recipe, in_turn, noted
from benchmarks.simulation.world import EDITABLE, World, digest, mix, reply_to, ruling, tokens
from greenroom import (
    Agent,
    AgentSetup,
    AuditLog,
    BaseAgent,
    Context,
    DeepAgent,
    LoopAgent,
    Message,
    Middleware,
    ModelError,
    ParallelAgent,
    Redact,
    SequentialAgent,
    Summarize,
    ToolCall,
    ToolResult,
    ToolUse,
    tool,
)
from greenroom.testing import Reply, ScriptedModel, call

# A turn that gets a reply and no work, to show what the session holds.
GOODBYE = "Goodbye."
SECRET = "secret-4111"


@dataclass(frozen=True)
class Use:
    """One tool call that a model makes in each turn."""

    part: Part
    write: Callable[[str], ToolCall]
    gated: bool = False

    def expect(self, text: str, effects: list[str]) -> str:
        allowed = ruling(self.part.name, text) if self.gated else text
        return "" if allowed is None else self.part.expect(allowed, effects)


def request_in(messages: Sequence[Message]) -> str:
    return next(each.text for each in reversed(messages) if each.role == "user" and tokens(each.text))


@dataclass(frozen=True)
class Plan:
    """Rounds of parallel calls. A call's id says which round it is of, since a summary may replace earlier ones."""

    name: str
    rounds: Sequence[Sequence[Use]]
    world: World
    padding: str = ""
    fails: bool = False
    closing: str = ""

    def decide(self, messages: list[Message]) -> Reply:
        self.world.last_prompts[self.name] = messages
        if messages[-1].text == GOODBYE:
            return GOODBYE
        last = next(each for each in reversed(messages) if each.role == "tool" or tokens(each.text))
        if last.role == "assistant":
            # Steering came after the answer.
            return last.text
        number, text = 0, last.text
        if results := last.tool_results:
            self.world.tool_errors |= {f"{each.name}: {each.text}": None for each in results if each.is_error}
            before, done, _ = results[0].call_id.split("-")
            # The result of an edited call also tells of the edit.
            given = [token for each in results for token in tokens(each.text) if not token.startswith("@edited.")]
            number, text = int(done) + 1, mix(self.name, f"@_.{before}", *given)
        if number == len(self.rounds):
            return ModelError(mix(self.name, text)) if self.fails else mix(self.name, text) + self.closing
        calls = [
            replace(use.write(self._argument(text, position)), id=f"{digest(text)}-{number}-{position}")
            for position, use in enumerate(self.rounds[number])
        ]
        return [self.padding, *calls] if self.padding else calls

    def expect(self, text: str, effects: list[str], hooked: bool = False) -> str:
        for number, uses in enumerate(self.rounds):
            results = [use.expect(self._argument(text, position), effects) for position, use in enumerate(uses)]
            if hooked:
                effects += [f"{self.name} after {digest(text)}-{number}-{position}" for position in range(len(uses))]
            text = mix(self.name, f"@_.{digest(text)}", *results)
        return mix(self.name, text)

    def _argument(self, text: str, position: int) -> str:
        return mix(f"{self.name}_{position}", text)


class Stepping(Middleware):
    def __init__(self, name: str, world: World) -> None:
        self._name, self._world = name, world

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        if setup.messages[-1].text != GOODBYE:
            label = mix(f"{self._name}_hook", request_in(setup.messages))
            await ctx.step("open", partial(act_in_step, self._world, label))

    async def after_tool(self, call: ToolUse, result: ToolResult, ctx: Context) -> None:
        await ctx.step("log", partial(act_in_step, self._world, f"{self._name} after {call.id}"))


class Asking(Middleware):
    def __init__(self, hook: str, world: World) -> None:
        self._hook, self._world = hook, world

    async def _ask(self, hook: str, about: str, ctx: Context) -> None:
        if hook == self._hook and (answer := await ctx.ask(mix(hook, about))) != reply_to(mix(hook, about)):
            self._world.complaints.append(f"wrong answer: {hook} at {ctx.address} got {answer}")

    async def after_model(self, reply: Message, ctx: Context) -> None:
        if reply.tool_calls:
            await self._ask("after_model", reply.tool_calls[0].arguments, ctx)

    async def before_tool(self, call: ToolUse, ctx: Context) -> None:
        await self._ask("before_tool", str(call.arguments), ctx)

    async def after_tool(self, call: ToolUse, result: ToolResult, ctx: Context) -> None:
        await self._ask("after_tool", result.text, ctx)

    async def after_agent(self, output: Any, ctx: Context) -> None:
        await self._ask("after_agent", output, ctx)


class Fallback(Middleware):
    async def on_error(self, error: Exception, ctx: Context) -> str | None:
        return " ".join(tokens(str(error))) if isinstance(error, ModelError) else None


def _use(maker: Maker, depth: int) -> tuple[Use, Any]:
    gated = maker.maybe("approvals", 0.25)
    kind = EDITABLE if gated and maker.maybe("edits", 0.6) else "gated"
    part = effect(maker, maker.name(kind), 0, gated=True) if gated else maker.part(depth)
    if part.is_function:
        made = tool(name=part.name, description="Works.", idempotent=part.idempotent, approval=gated)(part.component)
    else:
        made = part.component.as_tool(name=part.name, description="Works.")
    (parameter,) = made.spec.parameters["properties"]
    return Use(part, lambda text: call(part.name, **{parameter: text}), gated), made


def agent(maker: Maker, name: str, depth: int) -> Part:
    random, world = maker.random, maker.world
    chances = {"hooks": 0.15, "asking": 0.2, "fallbacks": 0.25, "summaries": 0.08, "redaction": 0.1, "audit": 0.15}
    has = [feature for feature, chance in chances.items() if maker.maybe(feature, chance)]
    widths = [1, 1, 1] if "summaries" in has else random.choice([[1], [2], [3], [1, 1], [2, 1]])
    made = [[_use(maker, depth if number == 0 else 0) for _ in range(width)] for number, width in enumerate(widths)]
    rounds = [[use for use, _ in uses] for uses in made]
    plan = Plan(name, rounds, world, "x" * 2400 * ("summaries" in has), "fallbacks" in has)
    if "redaction" in has:
        plan = replace(plan, closing=f" {SECRET}")
    hook = random.choice(["after_model", "before_tool", "after_tool", "after_agent"])

    async def audit(entry: dict[str, Any]) -> None:
        world.audit.append(entry)

    middleware: dict[str, Middleware] = {
        "audit": AuditLog(audit),
        "redaction": Redact(r"secret-\d+"),
        "hooks": Stepping(name, world),
        "asking": Asking(hook, world),
        "fallbacks": Fallback(),
        "summaries": Summarize(context_tokens=2000, model=ScriptedModel(lambda _: "Work went on.")),
    }
    built = Agent(
        name,
        ScriptedModel(plan.decide),
        description="Works.",
        tools=[each for uses in made for _, each in uses],
        middleware=[each for feature, each in middleware.items() if feature in has],
    )

    def expect(text: str, effects: list[str]) -> str:
        if "hooks" in has:
            effects.append(mix(f"{name}_hook", text))
        return plan.expect(text, effects, "hooks" in has)

    extras = "".join(f", asks in {hook}" if feature == "asking" else f", {feature}" for feature in has)
    return Part(name, f"rounds of {widths} calls{extras}", built, expect, [use.part for uses in rounds for use in uses])


def deep(maker: Maker, name: str, depth: int) -> Part:
    workers = maker.parts(1, 2, depth, "agent")

    def task(worker: Part) -> Use:
        return Use(worker, lambda text: call("task", request=text, agent=worker.name))

    plan = Plan(name, [list(map(task, workers))], maker.world)
    subagents = [worker.component for worker in workers]
    built = DeepAgent(name, ScriptedModel(plan.decide), description="Works.", subagents=subagents)
    return Part(name, "a DeepAgent gives each part a task", built, plan.expect, workers)


def transfer(maker: Maker, name: str, depth: int) -> Part:
    world, child = maker.world, maker.part(0, "agent")

    def decide(messages: list[Message]) -> Reply:
        world.last_prompts[name] = messages
        if messages[-1].text == GOODBYE:
            return GOODBYE
        last = next(each for each in reversed(messages) if tokens(each.text))
        return last.text if last.role == "assistant" else call(f"transfer_to_{child.name}")

    built = Agent(name, ScriptedModel(decide), description="Works.", subagents=[child.component])
    return Part(name, "hands the conversation over", built, child.expect, [child])


class Custom(BaseAgent[str]):
    def __init__(self, name: str, world: World, child: Part) -> None:
        self._world, self._child = world, child.runnable()
        subagents = [self._child] if isinstance(self._child, BaseAgent) else []
        super().__init__(name, description="Works.", subagents=subagents)

    async def run(self, messages: Sequence[Message], ctx: Context) -> str:
        label = await ctx.step("open", partial(act_in_step, self._world, mix(self.name, request_in(messages))))
        return mix(self.name, await self._child.invoke(label))


def custom(maker: Maker, name: str, depth: int) -> Part:
    child = maker.part(depth)

    def expect(text: str, effects: list[str]) -> str:
        return mix(name, child.expect(noted(mix(name, text), effects), effects))

    return Part(
        name, "a custom agent takes a step and invokes its part", Custom(name, maker.world, child), expect, [child]
    )


def workflow(maker: Maker, name: str, depth: int) -> Part:
    shape = maker.random.choice(["SequentialAgent", "ParallelAgent", "LoopAgent"])
    members = maker.parts(1 if shape == "LoopAgent" else 2, 2, depth, "agent")
    agents = [member.component for member in members]
    built: BaseAgent[Any]
    if shape == "LoopAgent":
        built = LoopAgent(name, agents, max_rounds=2)
    else:
        built = SequentialAgent(name, agents) if shape == "SequentialAgent" else ParallelAgent(name, agents)

    def expect(text: str, effects: list[str]) -> str:
        if shape == "ParallelAgent":
            return " ".join(member.expect(text, effects) for member in members)
        return in_turn(members * (2 if shape == "LoopAgent" else 1), text, effects)

    return Part(name, f"a {shape}", built, expect, members)


RECIPES = {
    "agent": Recipe("agent", agent, 5),
    "deep": Recipe("agent", deep, 0.6),
    "transfers": Recipe("agent", transfer, 0.8),
    "custom": Recipe("agent", custom),
    "workflows": Recipe("team", workflow, 1.5),
}

"""Functions, which serve as nodes and as tools."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from random import Random
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from benchmarks.simulation.parts import Maker, Part, Recipe, noted
from benchmarks.simulation.world import FORK, World, mix, reply_to, top_of
from greenroom import Context, Expired

_SCALARS = [
    Decimal("19.90"),
    datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/London")),
    datetime(2027, 1, 5, 9, 30),
    date(2027, 1, 5),
    time(9, 30),
    timedelta(days=1, microseconds=1),
    UUID(int=7),
    Path("a/b.txt"),
    b"\xff\x00",
    1 << 80,
    1.0,
    True,
    None,
    "7",
]


def any_value(random: Random, depth: int = 2) -> Any:
    if depth == 0 or random.random() < 0.3:
        return random.choice(_SCALARS)
    items = [any_value(random, depth - 1) for _ in range(2)]
    members = [random.choice(_SCALARS), "x"]
    return random.choice([items, tuple(items), {"a": items[0]}, set(members), frozenset(members), Counter("aab")])


def spelled(value: Any) -> str:
    """Unlike `==`, this tells 1 from 1.0, 1.5 from 1.50, and a time zone from its offset."""
    if isinstance(value, dict):
        return f"{type(value).__name__}({', '.join(f'{key!r}: {spelled(item)}' for key, item in value.items())})"
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(spelled, value))
        return f"{type(value).__name__}({', '.join(items if isinstance(value, list | tuple) else sorted(items))})"
    return repr(value)


def require_unchanged(world: World, got: Any, given: Any) -> None:
    if spelled(got) != spelled(given):
        world.complaints.append(f"changed value: {spelled(given)} came back as {spelled(got)}")


def effect(maker: Maker, name: str, depth: int, *, gated: bool = False) -> Part:
    world, idempotent, sync = maker.world, maker.random.random() < 0.3, maker.maybe("threads", 0.2)

    def act(text: str, ctx: Context) -> str:
        if gated:
            world.require_approval(mix(name, text), ctx)
        return world.act(mix(name, text), ctx, "idempotent" if idempotent else "once")

    async def act_async(text: str, ctx: Context) -> str:
        await asyncio.sleep(0)
        result = act(text, ctx)
        await asyncio.sleep(0)
        return result

    about = "an effect" + ", idempotent" * idempotent + ", in a thread" * sync + ", gated" * gated
    component = act if sync else act_async
    return Part(name, about, component, lambda text, effects: noted(mix(name, text), effects), (), idempotent)


async def act_in_step(world: World, label: str, ctx: Context) -> str:
    return world.act(label, ctx)


def steps(maker: Maker, name: str, depth: int) -> Part:
    world, asks, idempotent = maker.world, maker.maybe("questions", 0.5), maker.random.random() < 0.5

    async def run(text: str, ctx: Context) -> str:
        first = await ctx.step("first", partial(act_in_step, world, mix(f"{name}a", text)))
        label = mix(f"{name}b", await ctx.ask(first) if asks else first)
        both = await asyncio.gather(
            ctx.step("left", lambda: world.act(label, ctx)),
            ctx.step("right", lambda: world.act(mix(name, label), ctx, "idempotent"), idempotent=True),
        )
        return mix(name, *both)

    def expect(text: str, effects: list[str]) -> str:
        first = noted(mix(f"{name}a", text), effects)
        label = noted(mix(f"{name}b", reply_to(first) if asks else first), effects)
        return mix(name, label, noted(mix(name, label), effects))

    about = "a step, " + "a question, " * asks + "then two steps at once" + "; idempotent" * idempotent
    return Part(name, about, run, expect, (), idempotent)


def files(maker: Maker, name: str, depth: int) -> Part:
    asks = maker.maybe("questions", 0.3)

    async def run(text: str, ctx: Context) -> str:
        label = mix(name, text)
        path = f"{label[1:]}.txt"
        await ctx.files.write(path, "start end")
        await ctx.files.write(f"draft-{path}", label)
        await ctx.files.edit(path, "end", f"{label} end")
        if asks:
            await ctx.ask(label)
        await ctx.files.delete(f"draft-{path}")
        return mix(name, await ctx.files.read(path))

    about = "writes, edits, " + "asks, " * asks + "deletes and reads files; idempotent"
    return Part(name, about, run, lambda text, _: mix(name, mix(name, text)), (), True)


def values(maker: Maker, name: str, depth: int) -> Part:
    world, value = maker.world, any_value(maker.random)

    async def give() -> Any:
        return value

    async def run(text: str, ctx: Context) -> str:
        require_unchanged(world, await ctx.step("give", give, idempotent=True), value)
        return mix(name, text)

    return Part(name, f"a step returns {spelled(value)}", run, lambda text, _: mix(name, text), (), True)


def unordered(maker: Maker, name: str, depth: int) -> Part:
    """Steps of one name, over items that are not the same after a restart."""
    world = maker.world
    change = maker.random.choice(["rotate", "reverse", "vanish once done", "gain one", "rotate and run at once"])

    def items_of(text: str) -> list[str]:
        return [mix(f"{name}_{number}", text) for number in range(4 if change == "gain one" else 3)]

    async def run(text: str, ctx: Context) -> str:
        async def pay(item: str) -> None:
            if (receipt := await ctx.step("pay", partial(act_in_step, world, item))) != item:
                world.complaints.append(f"wrong record: the step for {item} got that of {receipt}")

        items, restarts = items_of(text), world.visit(mix(name, text), ctx)
        if change == "vanish once done":
            items = [item for item in items if not world.has_done(item, ctx)]
        elif change == "gain one":
            items = items if restarts else items[1:]
        elif change == "reverse":
            items = items[:: -1 if restarts % 2 else 1]
        else:
            items = items[restarts % 3 :] + items[: restarts % 3]
        if change == "rotate and run at once":
            await asyncio.gather(*map(pay, items))
            await ctx.ask(mix(name, text))
        else:
            for position, item in enumerate(items):
                if position == 2:
                    await ctx.ask(mix(name, text))
                await pay(item)
        return mix(name, text)

    def expect(text: str, effects: list[str]) -> str:
        effects += items_of(text)
        return mix(name, text)

    return Part(
        name, f"a step for each item, and a question; at each restart the items {change}", run, expect, (), True
    )


def waits(maker: Maker, name: str, depth: int) -> Part:
    """A message that came twice, or not at all, would put the ones after it out of turn."""
    world, idempotent = maker.world, maker.random.random() < 0.6
    count, nap = maker.random.randint(1, 3), maker.random.choice([0, 0.01, 600])

    def letters_for(text: str) -> list[str]:
        return [mix(f"{name}_{number}", text) for number in range(count)]

    async def run(text: str, ctx: Context) -> str:
        outside, own, letters = mix(name, text), mix(f"{name}_own", text), letters_for(text)
        world.awaited[ctx.run_id, outside] = letters
        received: list[str] = []
        for letter in letters:
            await ctx.send(ctx.run_id, own, letter, key=f"{ctx.run_id} {letter}")
            received.append(await ctx.receive(outside, str))
            await ctx.step("note", partial(act_in_step, world, letter))
        await ctx.sleep(nap)
        received += [await ctx.receive(own, str) for _ in letters]
        for mailbox in outside, own:
            with suppress(Expired):
                received.append(await ctx.receive(mailbox, str, timeout=0))
        # A fork keeps some messages, and is sent them all again.
        if received != 2 * letters and top_of(ctx.run_id) != FORK:
            world.complaints.append(f"wrong messages: {ctx.address} got {received}, not twice {letters}")
        return outside

    def expect(text: str, effects: list[str]) -> str:
        effects += letters_for(text)
        return mix(name, text)

    about = f"receives {count} from outside and {count} from itself, and sleeps {nap} s" + "; idempotent" * idempotent
    return Part(name, about, run, expect, (), idempotent)


def delegate(maker: Maker, name: str, depth: int) -> Part:
    world, child, swaps = maker.world, maker.part(depth), maker.maybe("unordered", 0.4)
    runnable = child.runnable()

    def items_of(text: str) -> list[str]:
        return [mix(f"{name}_{number}", text) for number in range(1 + swaps)]

    async def run(text: str, ctx: Context) -> str:
        items, backwards = items_of(text), world.visit(mix(name, text), ctx) % 2
        outputs = {item: await runnable.invoke(item) for item in (items[::-1] if backwards else items)}
        return mix(name, *(outputs[item] for item in items))

    def expect(text: str, effects: list[str]) -> str:
        return mix(name, *(child.expect(item, effects) for item in items_of(text)))

    about = "invokes its part" + " on two items, which swap at each restart" * swaps + "; idempotent"
    return Part(name, about, run, expect, [child], True)


def caller(maker: Maker, name: str, depth: int) -> Part:
    world, child = maker.world, maker.part(max(depth, 1), "agent", "graph")
    runnable = child.runnable()

    async def run(text: str, ctx: Context) -> str:
        return mix(name, await runnable.invoke(world.act(mix(name, text), ctx, "caller")))

    def expect(text: str, effects: list[str]) -> str:
        return mix(name, child.expect(noted(mix(name, text), effects), effects))

    return Part(name, "has an effect outside any step, then invokes its part", run, expect, [child])


RECIPES = {
    "effect": Recipe("function", effect, 5, leaf=True),
    "steps": Recipe("function", steps, 1.5, leaf=True),
    "files": Recipe("function", files, leaf=True),
    "values": Recipe("function", values, 0.7, leaf=True),
    "unordered": Recipe("function", unordered, 0.7, leaf=True),
    "waits": Recipe("function", waits, 1.2, leaf=True),
    "delegates": Recipe("function", delegate, 2.5),
    "callers": Recipe("function", caller, 2.5),
}

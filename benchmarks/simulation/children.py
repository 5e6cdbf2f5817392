"""Functions that spawn their part as child runs."""

import asyncio

from benchmarks.simulation.parts import Maker, Part, Recipe
from benchmarks.simulation.world import mix
from greenroom import Context


def spawner(maker: Maker, name: str, depth: int) -> Part:
    world, child = maker.world, maker.part(depth)
    runnable, count, at_once = child.runnable(), maker.random.randint(1, 2), maker.random.random() < 0.5
    swaps = count > 1 and maker.maybe("unordered", 0.4)

    def items_of(text: str) -> list[str]:
        return [mix(f"{name}_{number}", text) for number in range(count)]

    async def run(text: str, ctx: Context) -> str:
        items, backwards = items_of(text), swaps and world.visit(mix(name, text), ctx) % 2
        children = {item: await ctx.spawn(runnable, item) for item in (items[::-1] if backwards else items)}
        if at_once:
            return mix(name, *await asyncio.gather(*(children[item].result() for item in items)))
        return mix(name, *[await children[item].result() for item in items])

    def expect(text: str, effects: list[str]) -> str:
        return mix(name, *(child.expect(item, effects) for item in items_of(text)))

    about = f"spawns its part {count} times" + ", in an order that swaps" * swaps + ", gathers" * at_once
    return Part(name, f"{about}; idempotent", run, expect, [child], True)


RECIPES = {"children": Recipe("function", spawner, 2)}

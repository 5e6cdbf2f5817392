"""How a parent's time grows with its children. The aim is at most 12 times as long for 10 times as many.

python -m benchmarks.children [--few 100] [--many 1000] [--host local]
"""

import asyncio
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from greenroom import Chain, Context, Runner


async def quick(number: int) -> int:
    return number


async def sleepy(number: int, ctx: Context) -> int:
    await ctx.sleep(0.2)
    return number


QUICK, SLEEPY = (Chain(name=each.__name__).then(each, idempotent=True).compile() for each in (quick, sleepy))


async def in_turn(count: int, ctx: Context) -> int:
    children = [await ctx.spawn(QUICK, number) for number in range(count)]
    return sum([await child.result() for child in children])


async def gathered(count: int, ctx: Context) -> int:
    children = await asyncio.gather(*(ctx.spawn(QUICK, number) for number in range(count)))
    return sum(await asyncio.gather(*(child.result() for child in children)))


async def sleeping(count: int, ctx: Context) -> int:
    children = [await ctx.spawn(SLEEPY, number) for number in range(count)]
    return sum([await child.result() for child in children])


PARENTS = [Chain(name=each.__name__).then(each, idempotent=True).compile() for each in (in_turn, gathered, sleeping)]


async def seconds(runner: Runner[Any, Any], root: str, count: int) -> tuple[float, float]:
    """By the clock, and of this process's CPU."""
    began, used = time.perf_counter(), time.process_time()
    assert (await runner.run(count, root=root)).output == sum(range(count))
    return time.perf_counter() - began, time.process_time() - used


async def main(store: Path, few: int, many: int, host: Any) -> None:
    async with Runner(PARENTS, store=store, host=host) as runner:
        for root in runner.roots:
            await seconds(runner, root, 2)
            small, large = await seconds(runner, root, few), await seconds(runner, root, many)
            for measure, one, other in zip(("clock", "CPU"), small, large, strict=True):
                print(f"{root:9} {measure:5} {few}: {one:.2f} s, {many}: {other:.2f} s, {other / one:.1f} times")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--few", type=int, default=100)
    parser.add_argument("--many", type=int, default=1000)
    parser.add_argument("--host", choices=["ray", "local"], default="local")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "runs.db"), **vars(parser.parse_args())))

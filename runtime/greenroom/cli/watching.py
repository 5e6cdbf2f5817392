"""Showing a run while it works."""

import asyncio
from typing import Any

from rich.live import Live

from greenroom.cli.log import log_line
from greenroom.cli.screen import Screen
from greenroom.cli.tree import MAX_DETAIL, RunTree
from greenroom.runner.client.run import Result, Run

FRAME_SECONDS = 0.1


async def watch(screen: Screen, run: Run[Any]) -> Result[Any]:
    if screen.animated:
        await _draw(screen, run)
    elif not screen.as_json:
        async for event in run:
            if line := log_line(event, MAX_DETAIL):
                screen.notes.print(line)
    return await run


async def _draw(screen: Screen, run: Run[Any]) -> None:
    tree = RunTree()
    async for event in run.earlier_events():
        tree.take(event)

    async def animate() -> None:
        while True:
            live.refresh()
            await asyncio.sleep(FRAME_SECONDS)

    # Drawn from this loop, because Live's own thread would read the tree while it changes.
    with Live(tree, console=screen.notes, auto_refresh=False) as live:
        animation = asyncio.create_task(animate())
        try:
            async for event in run:
                tree.take(event)
        finally:
            animation.cancel()
            tree.stop()

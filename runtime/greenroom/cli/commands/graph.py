from greenroom.cli import options
from greenroom.cli.targets import load_root
from greenroom.compose.build.drawing import mermaid


async def graph(target: options.Target) -> None:
    """Print a graph or an agent tree as Mermaid."""
    print(mermaid(load_root(target)))

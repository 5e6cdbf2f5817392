"""A project's AGENTS.md, as part of an agent's instruction."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from greenroom.agents.middleware.base import AgentSetup, Middleware
from greenroom.agents.middleware.saved_text import read_saved
from greenroom.agents.middleware.sizes import bytes_in
from greenroom.context import Context
from greenroom.schema.errors import DefinitionError

_MAX_DEPTH = 5
_CODE = re.compile(r"^ *(```|~~~).*?(?:^ *\1|\Z)|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(r"(?<![^\s(])@((?:\\ |[^\s)])+)")
_PREFACE = "The people who keep this project wrote the notes below. Follow them where they apply to your task."


class AgentsMd(Middleware):
    """Reads the files, and those they name as `@path`, when it is built. No import leaves `root`.

    A path may be a folder that holds AGENTS.md. `root` defaults to the folder of each file.
    """

    def __init__(
        self, *paths: str | os.PathLike[str], root: str | os.PathLike[str] | None = None, max_bytes: int = 100_000
    ) -> None:
        seen: set[Path] = set()
        sections, size = [_PREFACE], 0
        for given in paths or ["AGENTS.md"]:
            path = Path(given).expanduser()
            path = path / "AGENTS.md" if path.is_dir() else path
            inside = Path(root or path.parent).expanduser().resolve()
            for section in _sections(path, inside, seen, 0):
                sections.append(section)
                if (size := size + bytes_in(section)) > max_bytes:
                    raise DefinitionError(
                        f"{path} and its imports are over {max_bytes:,} bytes. Shorten them, or raise max_bytes."
                    )
        self.text = "\n\n".join(sections)

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        setup.instruction = f"{setup.instruction}\n\n{self.text}".lstrip()


def _sections(path: Path, root: Path, seen: set[Path], depth: int) -> Iterator[str]:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise DefinitionError(f"{path} leads outside {root}. Move it inside, or give AgentsMd a wider root=.")
    if real in seen:
        return
    if depth > _MAX_DEPTH:
        raise DefinitionError(f"{path} is more than {_MAX_DEPTH} imports deep. Import it from a file nearer the top.")
    seen.add(real)
    text = read_saved(real)
    yield f"# From {real.relative_to(root).as_posix()}\n\n{text.strip()}"
    for mention in _IMPORT.findall(_CODE.sub(" ", text)):
        name = mention.replace("\\ ", " ").rstrip(".,;:!?")
        target = real.parent / os.path.expanduser(name)
        if os.path.isfile(target):
            yield from _sections(target, root, seen, depth + 1)
        # Anything else is prose, such as @alice or @types/node.
        elif target.suffix.lower() in (".md", ".txt"):
            warnings.warn(f"{path} imports {name}, which does not exist.", stacklevel=depth + 3)

"""A project's AGENTS.md, as part of an agent's instruction."""

import os
import re
import warnings
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from greenroom.agents.middleware.base import AgentSetup, Middleware, ModelRequest
from greenroom.agents.middleware.directory import Directory
from greenroom.agents.middleware.saved_text import read_saved
from greenroom.agents.middleware.sizes import bytes_in
from greenroom.context import Context
from greenroom.schema.errors import DefinitionError, FileError
from greenroom.schema.messages import Message

_MAX_DEPTH = 5
_CODE = re.compile(r"^ *(```|~~~).*?(?:^ *\1|\Z)|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(r"(?<![^\s(])@((?:\\ |[^\s)])+)")
_PREFACE = "The people who keep this project wrote the notes below. Follow them where they apply to your task."
_NAME = "AGENTS.md"
_NESTED = "These folders have notes of their own, which you are shown once you list or read something in them: "


class AgentsMd(Middleware):
    """Reads the files, and those they name as `@path`, when it is built. No import leaves `root`.

    A path may be a folder that holds AGENTS.md. `root` defaults to the folder of each file.
    An AGENTS.md in a folder below joins the instruction once a tool call names that folder.
    """

    def __init__(
        self, *paths: str | os.PathLike[str], root: str | os.PathLike[str] | None = None, max_bytes: int = 100_000
    ) -> None:
        seen: set[Path] = set()
        sections, size = [_PREFACE], 0
        tops: list[tuple[Path, Path]] = []
        for given in paths or [_NAME]:
            path = Path(given).expanduser()
            path = path / _NAME if path.is_dir() else path
            inside = Path(root or path.parent).expanduser().resolve()
            for section in _sections(path, inside, seen, 0):
                sections.append(section)
                if (size := size + bytes_in(section)) > max_bytes:
                    raise DefinitionError(
                        f"{path} and its imports are over {max_bytes:,} bytes. Shorten them, or raise max_bytes."
                    )
            if path.name == _NAME:
                tops.append((path.parent.resolve(), inside))
        self._nested = dict(each for top, inside in tops for each in _nested(top, inside, seen, max_bytes))
        self.text = "\n\n".join([*sections, *([_NESTED + ", ".join(self._nested)] if self._nested else [])])

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        setup.instruction = f"{setup.instruction}\n\n{self.text}".lstrip()

    async def wrap_model(
        self, request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]], ctx: Context
    ) -> Message:
        if self._nested:
            said = " ".join(call.arguments for message in request.messages for call in message.tool_calls)
            notes = [text for folder, text in self._nested.items() if any(folder + end in said for end in '/"')]
            request = replace(request, instruction="\n\n".join([request.instruction, *notes]))
        return await call_next(request)


def _nested(top: Path, root: Path, seen: set[Path], max_bytes: int) -> Iterator[tuple[str, str]]:
    """Each folder below `top` that has notes, with them, outer ones first. Nobody named these, so none is an error."""
    try:
        paths = [Path(each) for each in Directory(top).files_below(top) if each.endswith(f"/{_NAME}")]
    except (FileError, OSError) as error:
        warnings.warn(f"{top} was not searched for more {_NAME} files: {error}", stacklevel=4)
        return
    for path in sorted(paths, key=lambda each: each.parent.parts):
        try:
            if bytes_in(text := "\n\n".join(_sections(top / path, root, set(seen), 0))) > max_bytes:
                raise DefinitionError(f"With its imports, it is over {max_bytes:,} bytes.")
        except DefinitionError as error:
            warnings.warn(f"{top / path} was left out. {error}", stacklevel=4)
            continue
        if text:
            yield str(path.parent), f"For files in {path.parent}/, these notes overrule those above.\n\n{text}"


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

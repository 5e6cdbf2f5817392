"""Folders of instructions that a model loads when a task calls for them."""

import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from greenroom.agents.middleware.base import AgentSetup, Middleware
from greenroom.agents.middleware.directory import UNWALKED
from greenroom.agents.middleware.saved_text import read_saved
from greenroom.components.tools.base import ToolError, legal_name
from greenroom.components.tools.function import FunctionTool
from greenroom.context import Context
from greenroom.sandbox.sandbox import Sandbox
from greenroom.schema.errors import DefinitionError

_MAX_BYTES = 20_000_000
_MANIFEST = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
_MAX_DEPTH = 6
_NOT_CONTENT = ("node_modules", "__pycache__")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_PREFACE = (
    "You have skills: written guidance for certain kinds of task. When one fits your task, "
    "read it with load_skill before you start, and again if its text has left the conversation."
)


@dataclass(frozen=True)
class _Skill:
    description: str
    body: str
    files: dict[str, str]
    # Whether the model may choose it. If not, a user must ask for it.
    offered: bool

    @property
    def guidance(self) -> str:
        return self.body + (f"\n\nFiles that load_skill can read: {', '.join(self.files)}" if self.files else "")


class Skills(Middleware):
    """Each path is a folder with a SKILL.md, or has such folders below it. They are read when this is built.

    With a `sandbox`, commands can run the skills' scripts. A DeepAgent gives its own.
    """

    def __init__(self, *paths: str | os.PathLike[str], sandbox: Sandbox | None = None) -> None:
        self._skills: dict[str, _Skill] = {}
        problems = []
        for manifest in (each for path in paths for each in _manifests(Path(path).expanduser())):
            try:
                name, skill = _read_skill(manifest)
            except DefinitionError as error:
                problems.append(str(error))
                continue
            if self._skills.setdefault(name, skill) is not skill:
                problems.append(f"Two skills are called {name!r}. Change the name in {manifest}.")
        if not self._skills:
            raise DefinitionError(" ".join(problems) or 'Skills needs a folder: Skills("skills").')
        for problem in problems:
            warnings.warn(f"A skill was left out. {problem}", stacklevel=2)
        self.tools = [FunctionTool(self.load_skill, idempotent=True)]
        if sandbox:
            self.install(sandbox)

    def install(self, sandbox: Sandbox) -> None:
        for name, skill in self._skills.items():
            sandbox.include(f"/skills/{legal_name(name)}", skill.files)

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        listing = "\n".join(f"- {name}: {skill.description}" for name, skill in self._skills.items() if skill.offered)
        parts = [setup.instruction, f"{_PREFACE}\n{listing}" if listing else ""]
        # Only a root hears from a person. What a sub-agent is asked was written by a model.
        said = [each.text for each in setup.messages if each.role == "user" and ctx.frame.is_top]
        commands = {word for text in said for word in text.split(maxsplit=1)[:1]}
        for name, skill in self._skills.items():
            if f"/{name}" in commands:
                parts.append(f"With /{name}, the user asks you to follow the skill {name}:\n{skill.guidance}")
        setup.instruction = "\n\n".join(filter(None, parts))

    async def load_skill(self, name: str, file: str | None = None) -> str:
        """Read a skill's guidance, or one of the files that come with it.

        Args:
            name: The skill, as listed in your instructions.
            file: A file that the skill lists. Leave it out to read the guidance.
        """
        skill, file = self._skills.get(name), None if file == "SKILL.md" else file
        if skill is None or not (skill.offered or file):
            offered = ", ".join(name for name, each in self._skills.items() if each.offered)
            raise ToolError(f"There is no skill {name!r}. The skills are: {offered or 'none'}.")
        if not file:
            return skill.guidance
        if (text := skill.files.get(file.removeprefix("./"))) is None:
            raise ToolError(
                f"The skill {name!r} has no text file {file!r}. It has: {', '.join(skill.files) or 'none'}."
            )
        return text


def _manifests(folder: Path) -> list[Path]:
    """The search stops at each skill, whose folders are its own. Skills are often linked in, so it follows links."""
    found: list[Path] = []
    folders, seen = [folder], set()
    for each in folders:
        if (real := os.path.realpath(each)) in seen:
            continue
        seen.add(real)
        found += (own := sorted(each.glob(_MANIFEST)))
        if not own and len(each.relative_to(folder).parts) < _MAX_DEPTH:
            folders += sorted(inner for inner in each.glob("*/") if inner.name not in UNWALKED)
    if not found:
        raise DefinitionError(f"There is no SKILL.md in {folder.absolute()} or in the folders below it.")
    return found


def _read_skill(manifest: Path) -> tuple[str, _Skill]:
    folder = manifest.parent.resolve()
    if not Path(os.path.realpath(manifest)).is_relative_to(folder):
        raise DefinitionError(f"{manifest} is a link that leaves its folder. Link the whole folder instead.")
    parts = _FRONT_MATTER.fullmatch(read_saved(manifest))
    fields = _fields(parts[1]) if parts else {}
    if not parts or not fields.get("description"):
        raise DefinitionError(f"{manifest} must start with a `description: ...` line between two `---` lines.")
    files = _text_files(folder)
    files.pop(manifest.name, None)
    offered = fields.get("disable-model-invocation", "").lower() not in ("true", "yes", "on")
    return fields.get("name") or folder.name, _Skill(fields["description"], parts[2].strip(), files, offered)


def _fields(front_matter: str) -> dict[str, str]:
    import yaml

    try:
        # This loader builds only strings, lists and dicts.
        fields = yaml.load(front_matter, yaml.BaseLoader)
    except yaml.YAMLError:
        # People write "description: Use when: ...", which YAML refuses.
        fields = dict(re.findall(r"^(\w+):(.*(?:\n[ \t].*)*)", front_matter, re.MULTILINE))
    pairs = fields.items() if isinstance(fields, dict) else ()
    return {key: " ".join(value.split()) for key, value in pairs if isinstance(value, str)}


def _text_files(folder: Path) -> dict[str, str]:
    """Hidden files and links that leave the folder may be secrets, so they stay out."""
    files, size = {}, 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NOT_CONTENT)
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if not Path(os.path.realpath(path)).is_relative_to(folder):
                continue
            try:
                files[path.relative_to(folder).as_posix()] = text = read_saved(path)
            except DefinitionError:
                continue
            if (size := size + len(text)) > _MAX_BYTES:
                raise DefinitionError(f"The skill in {folder} holds over {_MAX_BYTES:,} bytes of text. Move data out.")
    return files

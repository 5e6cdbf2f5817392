"""Which files a search of a real folder passes over."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from greenroom.agents.middleware.saved_text import read_saved
from greenroom.sandbox.protocol import KEY_FILES
from greenroom.schema.errors import DefinitionError

RULE_FILES = (".git/info/exclude", ".gitignore", ".ignore")


@dataclass(frozen=True)
class IgnoreRules:
    """The gitignore patterns in force in a folder, by the folder that they are relative to, innermost first.

    `named` is where the search began. It was asked for, so no pattern that covers all of it applies.
    """

    named: Path
    layers: tuple[tuple[Path, Any], ...] = ()

    @classmethod
    def above(cls, named: Path, root: Path) -> Self:
        """Those from outside `named`, up to the top of the repository that `root` is in, or else up to `root`."""
        top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
        rules = cls(named)._with(top, KEY_FILES)
        for folder in reversed(named.parents):
            rules = rules.inside(folder) if folder.is_relative_to(top) else rules
        return rules

    def inside(self, folder: Path) -> Self:
        lines = []
        for name in RULE_FILES:
            with suppress(DefinitionError):
                lines += read_saved(folder / name).split("\n")
        return self._with(folder, lines) if lines else self

    def ignores(self, path: Path, is_folder: bool) -> bool:
        for folder, spec in self.layers:
            relative = str(path)[len(str(folder)) :].lstrip("/") + "/" * is_folder
            if (ignored := spec.check_file(relative).include) is not None:
                return bool(ignored)
        return False

    def _with(self, folder: Path, lines: Iterable[str]) -> Self:
        from pathspec import GitIgnoreSpec

        named = f"{self.named.relative_to(folder)}/" if folder in self.named.parents else None
        kept: list[Any] = []
        for line in lines:
            # Git too passes over a line that it cannot read.
            with suppress(Exception):
                spec = GitIgnoreSpec.from_lines([line], backend="re2")
                kept += [] if named and spec.match_file(named) else spec.patterns
        return type(self)(self.named, ((folder, GitIgnoreSpec(kept, backend="re2")), *self.layers))


def unignored(paths: Iterable[str], named: str, rule_files: Mapping[str, str]) -> list[str]:
    """The same rules, for files below `named` that are not on this disk. `rule_files` has texts by their path."""
    root, start = Path("/"), Path("/", named)

    @cache
    def rules_in(folder: Path) -> IgnoreRules | None:
        outer = IgnoreRules(start)._with(root, KEY_FILES) if folder == root else rules_in(folder.parent)
        if outer is None or (start in folder.parents and outer.ignores(folder, True)):
            return None
        texts = [rule_files.get(str((folder / name).relative_to(root)), "") for name in RULE_FILES]
        return outer._with(folder, "\n".join(texts).split("\n")) if any(texts) else outer

    return [
        each for each in paths if (rules := rules_in((root / each).parent)) and not rules.ignores(root / each, False)
    ]

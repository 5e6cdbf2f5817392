"""Pages and searches of files, of bounded size. Patterns run on RE2, which takes linear time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from greenroom.schema.errors import FileError

MAX_PATTERN_CHARS = 1000
MAX_GLOB_ALTERNATIVES = 64
EXCERPT_CHARS = 300
# Where a pattern first matches a line, or None.
Finder = Callable[[str], int | None]


def lines_of(text: str) -> list[str]:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return text.removesuffix("\n").split("\n") if text else []


def page(text: str, offset: int, limit: int, column: int, budget: int) -> str:
    lines, shown = lines_of(text), list[str]()
    if not lines:
        return "(The file is empty.)"
    if offset > len(lines):
        raise FileError(f"The file has only {len(lines)} lines. Use a smaller offset.")
    for number, line in enumerate(lines[offset - 1 : offset - 1 + limit], offset):
        row = f"{number}\t{line[column - 1 :]}"
        if len(row) > budget:
            if shown:
                break
            rest = column + budget - len(f"{number}\t")
            return f"{row[:budget]}\n(The line goes on. Continue with offset={number}, column={rest}.)"
        shown.append(row)
        budget, column = budget - len(row) - 1, 1
    if (following := offset + len(shown)) <= len(lines):
        shown.append(f"(The file has {len(lines)} lines. Continue with offset={following}.)")
    return "\n".join(shown)


def listing(rows: Sequence[str], budget: int, empty: str) -> str:
    for count, row in enumerate(rows):
        if (budget := budget - len(row) - 1) < 0:
            return "\n".join([*rows[:count], "(There is more. Narrow the path or the pattern.)"])
    return "\n".join(rows) or empty


def finder(pattern: str, *, ignore_case: bool = False) -> Finder:
    import re2

    options = re2.Options()
    options.log_errors, options.case_sensitive, options.never_capture = False, not ignore_case, True
    try:
        compiled = re2.compile(pattern.encode(errors="replace"), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise FileError(f"Invalid pattern ({reason}). Use RE2 syntax: no lookaround or backreferences.") from None

    def find(line: str) -> int | None:
        data = line.encode(errors="replace")
        match = compiled.search(data)
        return len(data[: match.start()].decode(errors="ignore")) if match else None

    return find


def matching_lines(path: str, text: str, find: Finder, most: int) -> list[str]:
    def rows() -> Iterable[str]:
        for number, line in enumerate(lines_of(text), 1):
            if (at := find(line)) is not None:
                start = max(at - EXCERPT_CHARS // 3, 0) if len(line) > EXCERPT_CHARS else 0
                before, after = f"(column {start + 1}) " if start else "", "…" * (len(line) > start + EXCERPT_CHARS)
                yield f"{path}:{number}: {before}{line[start : start + EXCERPT_CHARS]}{after}"

    return list(islice(rows(), most))


def matching_paths(paths: Iterable[str], folder: str, pattern: str) -> list[str]:
    """The pattern is relative to `folder`. One with no slash matches names at any depth."""
    import bracex
    from pathspec import PathSpec

    try:
        globs = bracex.expand(pattern.removeprefix("./"), keep_escapes=True, limit=MAX_GLOB_ALTERNATIVES)
        # In a glob, these two have no special meaning.
        spec = PathSpec.from_lines("gitignore", ("\\" * (each[:1] in "!#") + each for each in globs), backend="re2")
    except Exception as error:
        raise FileError(f"Invalid glob ({error}). Write one like **/*.md.") from None
    return [path for path in paths if spec.match_file(path.removeprefix(f"{folder}/"))]

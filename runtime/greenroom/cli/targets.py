"""From `file.py:name` or `module:name` to a Runner."""

import ast
import inspect
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from greenroom.cli.screen import Screen
from greenroom.compose.runnable import Runnable
from greenroom.runner.runner import Runner
from greenroom.schema.errors import DefinitionError, GreenroomError, InvalidInput

# What `asyncio.run` and `Runner.run_sync` say inside the command's own loop.
_SECOND_LOOP = re.compile("called from a running event loop|An event loop is running")


def load_runner(*targets: str) -> Runner:
    """Bare roots get a Runner with no settings, which must not silently stand in for the program's own."""
    roots = []
    for target in targets:
        module, found = _load(target)
        if isinstance(found, Runner) and len(targets) > 1:
            raise InvalidInput(
                f"{target} is a Runner, so it must be the only target. Give it every root: Runner([a, b])."
            )
        if isinstance(found, Runner):
            return found
        _check_for_runner(target, module, found)
        roots.append(found)
    return Runner(roots)


def _check_for_runner(target: str, module: ModuleType, found: Runnable[Any, Any]) -> None:
    source, _, name = target.rpartition(":")
    if runners := _runners_of(found, module):
        choices = " or ".join(f"{source}:{each}" for each in runners)
        raise InvalidInput(f"{target} would run without its Runner's deps, store and other settings. Name {choices}.")
    if settings := _settings_written_for(name, module):
        Screen().note(
            f"{source} gives {name} a Runner with {', '.join(settings)}, which this command does not use. "
            "To use it, name a function that returns that Runner."
        )


def load_root(target: str) -> Runnable[Any, Any]:
    _, found = _load(target)
    return found.root if isinstance(found, Runner) else found


def load_function(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise InvalidInput(f"{target!r} names no function. Write file.py:name or module:name.")
    with redirect_stdout(sys.stderr), _blaming(source):
        found: object = getattr(_import(source), name, None)
    if not callable(found):
        raise InvalidInput(f"{source} defines no function {name!r}. Check the name.")
    return found


def folder_of(target: str) -> Path:
    """Where a target's source is first looked for. Nothing is imported."""
    source = target.rpartition(":")[0]
    return _package_root(Path(source).resolve())[0] if _is_path(source) else Path.cwd()


def _is_path(source: str) -> bool:
    return source.endswith(".py") or os.sep in source


def _import(source: str) -> ModuleType:
    return _import_file(Path(source)) if _is_path(source) else _import_module(source)


def _load(target: str) -> tuple[ModuleType, Runner | Runnable[Any, Any]]:
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise InvalidInput(f"{target!r} is not a target. Write file.py:name or module:name, as in app.py:agent.")
    with redirect_stdout(sys.stderr), _blaming(source):
        module = _import(source)
        if not hasattr(module, name):
            raise InvalidInput(f"{source} defines no {name!r}. {_suggestion(module)}")
        found = getattr(module, name)
        if _is_factory(found):
            found = found()
    if not isinstance(found, Runner | Runnable):
        raise InvalidInput(f"{target} gives this {type(found).__name__}, which cannot be run. {_suggestion(module)}")
    return module, found


def _runners_of(root: object, module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if isinstance(value, Runner) and root in value.roots.values()]


def _settings_written_for(name: str, module: ModuleType) -> list[str]:
    """The keywords of `Runner(name, ...)` in the source. Inside a function, it cannot be seen any other way."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):
        return []
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("Runner") | ast.Attribute(attr="Runner"), [ast.Name(root)]) if root == name:
                if settings := [f"{each.arg}=" for each in node.keywords if each.arg]:
                    return settings
    return []


def _is_factory(found: object) -> bool:
    if not inspect.isfunction(found) or inspect.iscoroutinefunction(found):
        return False
    return all(each.default is not each.empty for each in inspect.signature(found).parameters.values())


def _suggestion(module: ModuleType) -> str:
    targets = {name: value for name, value in vars(module).items() if isinstance(value, Runner | Runnable)}
    if names := [name for name, value in targets.items() if not _runners_of(value, module)]:
        return f"Name one of: {', '.join(names)}."
    return "Name an agent, a graph, a Runner, or a function of no arguments that returns one."


def _import_module(name: str) -> ModuleType:
    _search_first(Path.cwd())
    return import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Import it under its own name, since that is how actors will find its tools."""
    if path.suffix != ".py" or not path.is_file():
        raise InvalidInput(f"There is no Python file {path}. Check the path, which starts from {Path.cwd()}.")
    path = path.resolve()
    folder, names = _package_root(path)
    _search_first(folder)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = None if "." in path.stem else find_spec(".".join(names))
    if spec is None or Path(spec.origin or "").resolve() != path:
        raise InvalidInput(f"{path.name} cannot be imported, as its name has a dot or is another module's. Rename it.")
    return import_module(spec.name)


def _package_root(path: Path) -> tuple[Path, list[str]]:
    """The folder from which a file is imported, and the parts of its module's name."""
    folder, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder, names = folder.parent, [folder.name, *names]
    return folder, names


def _search_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    """Turn what the user's module raises into one line that says where."""
    try:
        yield
    except Exception as error:
        libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        if _SECOND_LOOP.search(str(error)) and any(each.name == "<module>" for each in frames):
            # Dropping the coroutine that was never started would print a warning below the error.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                traceback.clear_frames(error.__traceback__)
            mend = 'Put that call under `if __name__ == "__main__":`.'
            raise InvalidInput(f"Importing {source} starts an event loop{where}. {mend}") from None
        if isinstance(error, DefinitionError) and where:
            raise DefinitionError(f"{error} This was raised{where}.") from None
        if isinstance(error, GreenroomError):
            raise
        missing = isinstance(error, ModuleNotFoundError)
        mend = "Check the name, or install it." if missing else "Fix that, and try again."
        raise InvalidInput(f"Loading {source} raised {type(error).__name__}{where}: {error}. {mend}") from None

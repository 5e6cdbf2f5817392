"""Getting the user's definitions, and the modules beside their program, to every actor."""

import copyreg
import dataclasses
import io
import os
import pickle
import pkgutil
import site
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import ray
from ray import cloudpickle

from greenroom.runner.worker import Catalog
from greenroom.schema.errors import DefinitionError, HostError
from greenroom_ray.internals import session_folder

MAX_CODE_BYTES = 64 << 20

# A dataclass from `__main__` travels by value. A copy of MISSING would read as a default for each of its fields.
copyreg.pickle(type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",)))


@dataclass(frozen=True)
class ProgramBundle:
    """The user's definitions and modules, packed for actors.

    On the caller's node an actor imports from where the caller does. Elsewhere it imports from `code`.
    """

    definitions: bytes
    node: str
    directory: str
    search_path: list[str]
    code: bytes

    def open(self) -> Catalog:
        if ray.get_runtime_context().get_node_id() == self.node:
            os.chdir(self.directory)
            sys.path[:0] = self.search_path
        else:
            sys.path.insert(0, str(_unzip(self.code)))
        try:
            catalog: Catalog = pickle.loads(self.definitions)
        except Exception as error:
            raise HostError(
                f"An actor cannot load the program ({type(error).__name__}: {error}). Install the same packages "
                "on every node, and start the Runner under `if __name__ == '__main__':`."
            ) from None
        return catalog


def bundle_program(catalog: Catalog, with_sources: bool) -> ProgramBundle:
    search_path = [os.path.abspath(entry) for entry in sys.path]
    node = ray.get_runtime_context().get_node_id()
    return ProgramBundle(_pickle(catalog), node, os.getcwd(), search_path, _zip_sources() if with_sources else b"")


def _pickle(catalog: Catalog) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(catalog)
    except Exception as error:
        raise DefinitionError(
            f"{_culprit(catalog)} cannot be sent to an actor ({error}). It holds a client, a lock or the like: "
            "make that in Runner(deps=factory), which runs in each actor, and reach it through ctx.deps."
        ) from None
    return pickled


def _culprit(catalog: Catalog) -> str:
    for definition in reversed(catalog.definitions):
        try:
            cloudpickle.dumps(definition)
        except Exception:
            return f"The {type(definition).__name__.removeprefix('Function').lower()} {definition.name!r}"
    return "The Runner's deps, callbacks or migrate hook"


def _zip_sources() -> bytes:
    """Only Python sources are shipped, so data and .env files stay where they are."""
    archive, size = io.BytesIO(), 0
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        for name, path in dict(_sources()).items():
            size += path.stat().st_size
            if size > MAX_CODE_BYTES:
                raise HostError(
                    f"The modules beside the program exceed {MAX_CODE_BYTES >> 20} MB. Install them instead."
                )
            zipped.write(path, name)
    return archive.getvalue()


def _unzip(code: bytes) -> Path:
    """Actors come and go, so those on one node share one copy."""
    session = session_folder()
    folder = session / f"greenroom-{blake2b(code, digest_size=16).hexdigest()}"
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=session) as scratch:
            (draft := Path(scratch, "code")).mkdir(0o700)
            zipfile.ZipFile(io.BytesIO(code)).extractall(draft)
            # Another actor may have got there first.
            with suppress(OSError):
                draft.rename(folder)
    return folder


def _sources() -> Iterator[tuple[str, Path]]:
    """The modules in each folder that the program has imported its own code from, and their packages."""
    # Not all of sys.prefix, which may be /usr, above a program in /usr/src/app.
    installed = [*map(sysconfig.get_path, ("stdlib", "scripts")), *site.getsitepackages(), site.getusersitepackages()]
    installed += site.getsitepackages([sys.base_prefix])
    loaded = {name.partition(".")[0] for name in sys.modules}
    for folder in reversed([Path(entry).absolute() for entry in sys.path]):
        if not folder.is_dir() or any(folder.is_relative_to(each) for each in installed):
            continue
        for entry in folder.iterdir():
            if entry.suffix == ".py" and entry.is_file():
                yield entry.name, entry
            elif entry.name in ("greenroom", "greenroom_ray") or not entry.name.isidentifier():
                continue
            elif os.path.isfile(entry / "__init__.py") or _is_loaded_namespace(entry, loaded):
                yield from ((str(path.relative_to(folder)), path) for path in entry.rglob("*.py") if path.is_file())


def _is_loaded_namespace(entry: Path, loaded: set[str]) -> bool:
    return entry.name in loaded and str(entry) in getattr(sys.modules.get(entry.name), "__path__", ())

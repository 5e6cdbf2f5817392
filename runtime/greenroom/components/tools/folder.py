"""Which real folder a tenant's tools work in."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from greenroom.context import Context
from greenroom.core.functions import call_anywhere
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import DefinitionError

_Path = str | os.PathLike[str]
FolderSource = _Path | Callable[[Context], _Path | Awaitable[_Path]]
_EXAMPLE = "lambda ctx: folders[ctx.tenant]"


class Folder:
    """A fixed folder serves only the default tenant, so that tenants never share files by accident."""

    def __init__(self, source: FolderSource, owner: str) -> None:
        # An actor may have another working directory.
        self._owner, self._start = owner, Path.cwd()
        self._source = source if callable(source) else self._existing(source)

    def require_serves(self, tenant: str) -> None:
        if isinstance(self._source, Path) and tenant != DEFAULT_TENANT:
            raise DefinitionError(
                f"{self._owner} has a fixed folder, which serves only the default tenant, not {tenant!r}. In its "
                f"place, pass a function of the Context: {_EXAMPLE}. It may return one folder for all to share."
            )

    async def path_for(self, ctx: Context) -> Path:
        self.require_serves(ctx.tenant)
        if isinstance(self._source, Path):
            return self._source
        given = await call_anywhere(self._source, ctx)
        if isinstance(given, str | os.PathLike) and _is_steered(Path(given), ctx.tenant):
            raise DefinitionError(
                f"The tenant's name {ctx.tenant!r} reads as a path, which could lead to another's files. "
                f"Have the function of {self._owner} look the folder up: {_EXAMPLE}."
            )
        return self._existing(given)

    def _existing(self, given: object) -> Path:
        if not isinstance(given, str | os.PathLike):
            raise DefinitionError(f"{self._owner} needs the path of a folder, not {given!r}.")
        path = (self._start / Path(given).expanduser()).resolve()
        if not os.fspath(given) or not path.is_dir():
            raise DefinitionError(f"{self._owner} works in {os.fspath(given)!r}, which is not a folder. Create it.")
        return path


def _is_steered(path: Path, tenant: str) -> bool:
    """Whether a name such as "../x", "/x" or "." was joined into the path, as by `base / ctx.tenant`."""
    is_plain = Path(tenant).name == tenant != ".."
    return not is_plain and set(Path(tenant.strip("/")).parts) <= set(path.parts)

"""What to tell someone who lacks an optional dependency."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, requires
from importlib.util import find_spec

from greenroom.schema.errors import DefinitionError


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the imports of an extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DefinitionError(f"{error.name} is missing. {install_advice(extra)}") from None


def install_advice(extra: str) -> str:
    """The command names the extra's own packages, since an index may hold a stranger's project called greenroom."""
    try:
        declared = [each.partition(";") for each in requires("greenroom") or ()]
    except PackageNotFoundError:
        return f"Install Greenroom's {extra} extra, as its README says."
    packages = [package.strip() for package, _, marker in declared if f"extra == '{extra}'" in marker.replace('"', "'")]
    # An environment that uv made has no pip.
    pip, uv = [sys.executable, "-m", "pip", "install"], ["uv", "pip", "install", "--python", sys.executable]
    return f"Install the {extra} extra: {shlex.join([*(pip if find_spec('pip') else uv), *packages])}"

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from greenroom.cli.program import command_line
from greenroom.cli.screen import Screen
from greenroom.cli.wording import one_line
from greenroom.schema.errors import InvalidInput

_STARTER = Path(__file__).parents[1] / "starter"
# These need each other. The settings files may be the user's own.
_CODE = "app.py", "test_app.py"
_SETTINGS = ".env", ".gitignore"


async def init(folder: Annotated[Path, Argument(metavar="FOLDER", help="It is made if it is missing.")]) -> None:
    """Start a project: an agent, a tool that needs approval, and a test. It runs with no key."""
    screen = Screen()
    if taken := [name for name in _CODE if os.path.lexists(folder / name)]:
        raise InvalidInput(f"{folder / taken[0]} exists already, so nothing was written. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        written = [name for name in (*_CODE, *_SETTINGS) if _create(folder / name)]
    except OSError as error:
        raise InvalidInput(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    screen.write(one_line(f"Wrote {', '.join(written)} in {folder.resolve()}"))
    if ".env" not in written:
        screen.write("Kept your .env. Set MODEL there to use a real model.")
    if ".gitignore" not in written:
        screen.write("Kept your .gitignore. Have it list .env and .greenroom/, which hold keys and conversations.")
    screen.write("\nTry it:")
    if not folder.samefile("."):
        screen.write(f"  cd {shlex.quote(os.path.join('.', folder) if str(folder).startswith('-') else str(folder))}")
    screen.write(f"  {command_line('run', ['app.py:clerk', 'Refund 40 for order A-1042'], [], folder.resolve())}")


def _create(path: Path) -> bool:
    """False if something is there already."""
    # Keys will be put in .env, so only its owner may read it.
    mode = 0o600 if path.name == ".env" else 0o666
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write((_STARTER / f"{path.name.lstrip('.')}.txt").read_bytes())
    except FileExistsError:
        return False
    return True

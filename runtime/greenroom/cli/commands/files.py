import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import counted, harmless
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import InvalidInput


async def files(
    run_id: options.RunId,
    path: Annotated[str | None, Argument(metavar="[PATH]", help="Only this file, which is printed.")] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="Save the files here. Nothing is overwritten.")] = None,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List, print or save the files that a run has left."""
    screen = Screen(as_json)
    async with existing_store(store) as operations:
        texts = await operations.files(run_id, tenant=tenant)
    if path is not None:
        if path not in texts:
            raise InvalidInput(f"Run {run_id} has no file {path!r}. Leave out the path to list its files.")
        texts = {path: texts[path]}
    contents = {name: text.encode() for name, text in texts.items()}
    if out is not None:
        _save(contents, out)
        screen.note(f"Saved {counted(len(contents), 'file')} in {out}.")
    if as_json:
        text = {} if path is None else {"text": texts[path]}
        screen.write_json([{"path": name, "size": len(data), **text} for name, data in contents.items()])
    elif path is None or out is not None:
        for name, data in contents.items():
            screen.write(f"{len(data):>11,}  {harmless(name)}")
        if not contents:
            screen.note("No files.")
    elif sys.stdout.isatty():
        screen.write(harmless(texts[path].removesuffix("\n")))
    else:
        sys.stdout.buffer.write(contents[path])
        sys.stdout.buffer.flush()


def _save(contents: Mapping[str, bytes], folder: Path) -> None:
    """A model chose these paths, so all are checked before any is written."""
    try:
        for name, data in contents.items():
            if not (target := folder / name).resolve().is_relative_to(folder.resolve()):
                raise InvalidInput(f"{target} is a link out of {folder}, so nothing was saved. Use an empty folder.")
            if target.exists() and target.read_bytes() != data:
                raise InvalidInput(f"{target} exists and differs, so nothing was saved. Use an empty folder.")
        for name, data in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError as error:
        raise InvalidInput(f"Cannot write {error.filename}: {error.strerror}. Choose another folder.") from None

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from greenroom.cli import options
from greenroom.cli.screen import Screen
from greenroom.cli.stored import existing_store
from greenroom.cli.wording import counted, harmless
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.runner.client.operations import Operations
from greenroom.schema.errors import InvalidInput
from greenroom.workspace.table import Entry, as_bytes


async def files(
    run_id: options.RunId,
    path: Annotated[str | None, Argument(metavar="[PATH]", help="Only this file, which is printed.")] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="Save the files here. Nothing is overwritten.")] = None,
    diff: Annotated[bool, Option("--diff", help="Show what --apply would change.")] = False,
    apply: Annotated[bool, Option("--apply", help="Show the changes, ask, and make them in the folder.")] = False,
    folder: Annotated[
        Path | None, Option("--folder", metavar="FOLDER", help="The sandbox's folder, for --diff and --apply.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Apply without asking.")] = False,
    as_json: options.Json = False,
    store: options.Store = None,
    tenant: options.Tenant = DEFAULT_TENANT,
) -> None:
    """List, print, save or apply the files that a run has left."""
    screen = Screen(as_json)
    if diff or apply:
        if path is not None or out is not None or as_json:
            raise InvalidInput("--diff and --apply cover all of a run's files. Leave out PATH, --out and --json.")
        # The store does not say where the folder is, and new files would fit in any wrong one.
        if folder is None:
            raise InvalidInput("Name the folder that the sandbox started from, as in --folder project or --folder .")
        async with existing_store(store) as operations:
            changes = await operations.changes(run_id, tenant=tenant)
            earlier = await _earlier_versions(operations, run_id, tenant)
        await _patch(screen, changes, earlier, folder, apply=apply, yes=yes)
        return
    async with existing_store(store) as operations:
        texts = await operations.files(run_id, tenant=tenant)
    if path is not None:
        if path not in texts:
            raise InvalidInput(f"Run {run_id} has no file {path!r}. Leave out the path to list its files.")
        texts = {path: texts[path]}
    contents = {name: as_bytes(text) for name, text in texts.items()}
    if out is not None:
        _save(contents, out)
        screen.note(f"Saved {counted(len(contents), 'file')} in {out}.")
    if as_json:
        text = {"text": texts[path]} if path is not None and isinstance(texts[path], str) else {}
        screen.write_json([{"path": name, "size": len(data), **text} for name, data in contents.items()])
    elif path is None or out is not None:
        for name, data in contents.items():
            screen.write(f"{len(data):>11,}  {harmless(name)}")
        if not contents:
            screen.note("No files.")
    elif sys.stdout.isatty():
        if isinstance(content := texts[path], bytes):
            raise InvalidInput(f"{path!r} is not text. Redirect it to a file, or save it with --out.")
        screen.write(harmless(content.removesuffix("\n")))
    else:
        sys.stdout.buffer.write(contents[path])
        sys.stdout.buffer.flush()


async def _earlier_versions(operations: Operations, run_id: str, tenant: str) -> set[tuple[str, bytes]]:
    """What the session's last hundred turns before this one left, since any of them may have been applied."""
    session = (await operations.summary(run_id, tenant=tenant)).session
    versions: set[tuple[str, bytes]] = set()
    for turn in await operations.runs(tenant=tenant, session=session, before=run_id, limit=100) if session else ():
        # One that was cancelled in the queue has no place among the turns, and would show the latest files.
        if turn.usage.tool_calls:
            changes = await operations.changes(turn.run_id, tenant=tenant)
            versions |= {(path, each.fingerprint) for path, each in changes.items()}
    return versions


async def _patch(
    screen: Screen,
    changes: Mapping[str, Entry],
    earlier: set[tuple[str, bytes]],
    folder: Path,
    *,
    apply: bool,
    yes: bool,
) -> None:
    from greenroom.sandbox.patch import Patch

    try:
        patch = Patch(changes, folder, earlier)
        if not patch.changes:
            screen.note(f"Nothing to change in {patch.folder}.")
            return
        text = patch.diff().removesuffix("\n")
        screen.write(harmless(text) if apply or sys.stdout.isatty() else text)
        if apply:
            patch.check()
            plan = f"{counted(len(patch.changes), 'change')} to {patch.folder}"
            if not yes and not await _agreed(screen, f"Apply {plan}? [y/N] "):
                raise InvalidInput(f"Nothing was applied. Add --yes to apply {plan}.")
            patch.apply()
            screen.note(f"Applied {plan}.")
    except (PermissionError, FileNotFoundError, FileExistsError) as error:
        raise InvalidInput(f"Stopped at {error.filename}: {error.strerror}. Fix that, and run this again.") from None


async def _agreed(screen: Screen, question: str) -> bool:
    from greenroom.cli.prompts import Keyboard

    with suppress(EOFError):
        return screen.attended and (await Keyboard().line(question)).strip().lower() in ("y", "yes")
    return False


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

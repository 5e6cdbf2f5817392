"""Reading the `mcp.json` that editors and desktop apps keep their servers in."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from greenroom.schema.errors import DefinitionError

_STRING = r'("(?:[^"\\\n]|\\.)*+")'
_COMMENT = re.compile(rf"{_STRING}|//[^\r\n]*|/\*(?s:.*?)\*/")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_VARIABLE = re.compile(r"\$\{(?:env:|input:)?([^}]*?)(?::-([^}]*))?\}")
_EDITOR_FOLDERS = ".vscode", ".cursor", ".gemini", ".roo"
_URL_KEYS = "url", "serverUrl", "httpUrl"
_TYPES = {"stdio": "stdio", "sse": "sse", "http": "http", "streamablehttp": "http"}


def read_config(path: Path, names: Sequence[str], variables: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By each server's name, the options of its MCPServer. With no `names`, every server that is not disabled."""
    entries = _entries(path)
    if unknown := [name for name in names if name not in entries]:
        raise DefinitionError(f"{path} has no server {unknown[0]!r}. It has: {', '.join(entries) or 'none'}.")
    project = path.parent.parent if path.parent.name in _EDITOR_FOLDERS else path.parent
    built_in = {"workspaceFolder": str(project), "workspaceFolderBasename": project.name}
    built_in |= {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep}
    values, servers = {**os.environ, **built_in, **variables}, {}
    for name in names or entries:
        try:
            entry = _Entry(entries[name], values)
            if not entry.is_disabled():
                servers[name] = entry.options(project)
            elif names:
                raise ValueError("is disabled")
        except ValueError as error:
            raise DefinitionError(f"In {path}, the server {name!r} {error}.") from None
    return servers


def _entries(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        for pattern in _COMMENT, _TRAILING_COMMA:
            # Blanks keep the line and column of a later mistake.
            text = pattern.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
        config = json.loads(text, object_pairs_hook=_without_repeats, parse_float=str)
    except OSError as error:
        raise DefinitionError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise DefinitionError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise DefinitionError(f"{path} is not valid JSON: {error}.") from None
    match config:
        case {"mcpServers": dict(first), "servers": dict(second)}:
            if shared := first.keys() & second.keys():
                raise DefinitionError(f'{path} has {min(shared)!r} under both "mcpServers" and "servers". Keep one.')
            return first | second
        case {"mcpServers": dict(entries)} | {"servers": dict(entries)} | {"mcp": {"servers": dict(entries)}}:
            return entries
    raise DefinitionError(f'{path} lists no servers. Write {{"mcpServers": {{"name": {{"command": "..."}}}}}}.')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice")
    return found


class _Entry:
    """One server's part of the file. Each ValueError ends a sentence about it, and quotes no value."""

    def __init__(self, fields: object, variables: Mapping[str, str]) -> None:
        if not isinstance(fields, dict):
            raise ValueError('must be an object, with a "command" or a "url"')
        self._fields = {key: value for key, value in fields.items() if value is not None}
        self._variables = variables

    def is_disabled(self) -> bool:
        return self._get("disabled", bool, "true or false") or self._fields.get("enabled") is False

    def options(self, project: Path) -> dict[str, Any]:
        command = self._text(self._get("command", str, "text"))
        url = self._text(next(filter(None, (self._get(key, str, "text") for key in _URL_KEYS)), ""))
        if bool(command) == bool(url):
            raise ValueError('needs either a "command" or a "url"')
        written = self._get("type", str, "text") or self._get("transport", str, "text")
        usual = "stdio" if command else "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
        kind = _TYPES.get(re.sub("[-_]", "", written.lower()) or usual)
        if kind is None or (kind == "stdio") != bool(command):
            raise ValueError(f'has the type {written!r}. Use "stdio" with a command, and "http" or "sse" with a url')
        if "envFile" in self._fields:
            raise ValueError('has an "envFile", which is not read. Name its variables in "env", as "KEY": "${KEY}"')
        options: dict[str, Any] = {"exclude": self._list("disabledTools") + self._list("excludeTools")}
        if "includeTools" in self._fields:
            options["include"] = self._list("includeTools")
        if url:
            return options | {"url": url, "headers": self._mapping("headers"), "sse": kind == "sse"}
        folder = project / os.path.expanduser(self._text(self._get("cwd", str, "text")))
        words, arguments = [command], self._list("args")
        if not (arguments or shutil.which(command) or (folder / os.path.expanduser(command)).exists()):
            # Some apps take a whole command line here.
            words = shlex.split(command)
        command_line = [os.path.expanduser(word) for word in (*words, *arguments)]
        return options | {"command": command_line, "env": self._mapping("env"), "cwd": folder}

    def _get(self, key: str, kind: type, wanted: str) -> Any:
        if not isinstance(value := self._fields.get(key, kind()), kind):
            raise ValueError(f'needs {wanted} for "{key}"')
        return value

    def _list(self, key: str) -> list[str]:
        return [self._text(item) for item in self._get(key, list, "a list")]

    def _mapping(self, key: str) -> dict[str, str]:
        given = self._get(key, dict, "an object")
        return {name: self._text(value) for name, value in given.items() if value is not None}

    def _text(self, value: object) -> str:
        if not isinstance(value, str | int):
            raise ValueError("has a list, an object or null where text belongs")
        return _VARIABLE.sub(self._expand, value) if isinstance(value, str) else json.dumps(value)

    def _expand(self, found: re.Match[str]) -> str:
        name, default = found.groups()
        value = self._variables.get(name)
        if default is not None:
            return str(value or default)
        if value is None:
            raise ValueError(f"uses {found[0]}, which is not set. Export it, or pass variables={{{name!r}: ...}}")
        return str(value)

"""Options from the environment: `--max-body` is also GREENROOM_MAX_BODY."""

from typer.core import TyperGroup, TyperOption

# The options of these commands decide or delete, which a variable left in a shell must never do.
_DECIDING = ("answer", "resume", "cancel", "prune", "files")
_WHERE = ("--store", "--host", "--address", "--tenant")
# GREENROOM_PORT is the Runner actor's.
_RENAMED = {"--port": "--http-port"}


def read_environment(commands: TyperGroup) -> None:
    for name, command in commands.commands.items():
        for option in command.params:
            flag = option.opts[0]
            if isinstance(option, TyperOption) and (flag in _WHERE or name not in _DECIDING):
                option.envvar = "GREENROOM_" + _RENAMED.get(flag, flag).lstrip("-").replace("-", "_").upper()
                option.show_envvar = False

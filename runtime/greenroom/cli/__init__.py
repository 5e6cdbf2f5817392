"""The `greenroom` command."""

from greenroom.cli.app import main
from greenroom.cli.exits import ExitCode

__all__ = ["ExitCode", "main"]

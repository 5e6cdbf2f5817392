"""A Runner behind HTTP. Needs the `server` extra."""

from greenroom.core.extras import install_advice
from greenroom.schema.errors import DefinitionError

try:
    from greenroom.server.app import create_app
    from greenroom.server.notebook import open_console
    from greenroom.server.serving import serving
except ModuleNotFoundError as error:
    raise DefinitionError(f"Serving needs {error.name}. {install_advice('server')}") from None

__all__ = ["create_app", "open_console", "serving"]

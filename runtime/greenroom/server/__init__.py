"""A Runner behind HTTP. Needs the `server` extra."""

from greenroom.server.app import create_app
from greenroom.server.serving import serving

__all__ = ["create_app", "serving"]

"""The run that a model is working for."""

from contextvars import ContextVar

from greenroom.core.frame import Environment, current_frame

# Set while a model streams, since its step hides the frame.
calling_run: ContextVar[Environment | None] = ContextVar("greenroom_calling_run", default=None)


def current_run() -> Environment | None:
    return frame.env if (frame := current_frame.get()) else calling_run.get()

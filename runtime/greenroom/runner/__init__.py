"""The Runner, its coordinator and its workers."""

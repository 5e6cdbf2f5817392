"""How a Runner, its coordinator and its workers talk."""

"""Kills and freezes the parts of a real cluster while it works, and checks what its tools did."""

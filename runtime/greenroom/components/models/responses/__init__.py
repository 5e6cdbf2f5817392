"""The Responses format, and the calls that its provider hosts."""

"""What runs in the Runner actor: it owns runs, writes the store and hands out work. It runs no user code."""

"""Steps: running, replaying and recovering work."""

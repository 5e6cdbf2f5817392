"""Steps, their records and the context they run in."""

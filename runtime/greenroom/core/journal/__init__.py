"""A run's journal: its records, and what a step can ask of it."""

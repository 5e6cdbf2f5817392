"""The files that a run's agents and tools share."""

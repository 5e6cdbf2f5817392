"""A confined place for a model's commands, whose files are part of the run's workspace."""

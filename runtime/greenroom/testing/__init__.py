"""Stand-ins for a model, to test agents with."""

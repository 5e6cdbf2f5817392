"""Building and checking graphs."""

"""Models and tools that differ by tenant, behind one agent definition."""

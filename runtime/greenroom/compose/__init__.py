"""Graphs and the scheduler that runs them."""

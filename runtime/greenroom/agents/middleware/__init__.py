"""Middleware: hooks around an agent, its model and its tools."""

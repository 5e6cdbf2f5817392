"""Handlers that watch steps."""

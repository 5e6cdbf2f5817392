"""Streams of chunks."""

"""Keeping chosen text from models, the store and readers."""

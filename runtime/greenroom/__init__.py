"""Durable trees of LLM agents on Ray."""

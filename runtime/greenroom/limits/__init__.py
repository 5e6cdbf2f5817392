"""Budgets for runs, and rate limits for model endpoints."""

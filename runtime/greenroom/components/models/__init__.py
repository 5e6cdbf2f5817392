"""Models. `base` says what a chat model is, `step` makes its call durable, and each provider has a folder.

A provider implements one attempt. `history` and `schemas` fit the request to its `quirks`, and `transport` supplies
retries, limits and balancing.
"""

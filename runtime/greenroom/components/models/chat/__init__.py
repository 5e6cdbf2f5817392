"""The Chat Completions format: writing a request, and reading a reply in any dialect."""

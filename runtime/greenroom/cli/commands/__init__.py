"""One command a file. Each is an async function whose parameters are its arguments and options."""

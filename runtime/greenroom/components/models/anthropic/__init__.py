"""Claude, through the Messages API: `chat` is the model, `request` writes to the API and `stream` reads from it."""

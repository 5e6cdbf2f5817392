"""Claude, through Anthropic's Messages API. `chat` is the model."""

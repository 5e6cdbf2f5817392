"""Models behind the OpenAI APIs."""

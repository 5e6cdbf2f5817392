"""Google's Gemini models, through the `google-genai` package."""

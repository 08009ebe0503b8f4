"""A model that another OpenAI-compatible server runs."""

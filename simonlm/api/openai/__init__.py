"""OpenAI's API: Chat Completions, Completions, Responses, embeddings and models."""

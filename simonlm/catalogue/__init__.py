"""The model catalogue, and fetching a model's GGUF by download or conversion."""

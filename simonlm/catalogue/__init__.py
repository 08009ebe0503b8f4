"""A name becomes a GGUF on disk."""

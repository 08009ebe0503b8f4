"""Conversion from safetensors to GGUF, without torch."""

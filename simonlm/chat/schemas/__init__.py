"""Structured outputs: JSON Schema to a grammar, and validation of what a grammar can't enforce."""

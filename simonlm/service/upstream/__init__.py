"""Upstreams: models that run on another OpenAI-compatible server."""

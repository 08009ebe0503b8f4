"""Sends each request to a model: routing, the pool of loaded models, upstreams and web search."""

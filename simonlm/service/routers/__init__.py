"""Choosing a router's branch, and whether to search, from what a request asks for."""

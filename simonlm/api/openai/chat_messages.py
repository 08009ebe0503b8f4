"""The old path of two names that hosts/endpoint.py imports."""

from simonlm.api.messages import WireMessage, to_messages

__all__ = ["WireMessage", "to_messages"]

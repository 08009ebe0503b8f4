from simonlm.hosts.endpoint import EndpointHandler

__all__ = ["EndpointHandler"]

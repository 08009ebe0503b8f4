"""Hugging Face's ways in: a ZeroGPU Space and an Inference Endpoint."""

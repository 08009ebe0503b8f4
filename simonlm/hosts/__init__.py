"""Hosting on Hugging Face: a ZeroGPU Space or an Inference Endpoint."""

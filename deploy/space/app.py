# Before anything that could touch CUDA, as ZeroGPU demands.
import spaces  # noqa: F401

from simonlm.hosts.space import launch

launch()

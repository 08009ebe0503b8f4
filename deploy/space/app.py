# ZeroGPU requires this import to come before anything that could initialise CUDA.
import spaces  # noqa: F401

from simonlm.hosts.space import launch

launch()

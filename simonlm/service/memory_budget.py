"""Whether one more model fits beside those that are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from simonlm.engine import machine
from simonlm.settings import Settings


@dataclass(frozen=True)
class Reservation:
    """The memory set aside for a loaded model, including what its KV cache may yet grow to."""

    total_bytes: int
    vram_fraction: float
    """The fraction of `total_bytes` that is in dedicated VRAM."""
    private_bytes: int
    """The RAM that unloading the model would add to the free memory."""


def fits(
    size: int, max_vram: int, loaded: Sequence[Reservation], settings: Settings, cpu_only: int = 0
) -> bool:
    """Whether `size` bytes, `cpu_only` of which can't be offloaded, fit beside `loaded` models."""
    if not loaded:
        return True  # A lone model always gets a try: its load adapts to the free memory.
    offloaded = min(max_vram, size - cpu_only)
    # If other models hold VRAM that this one needs, unloading them beats running it on the CPU.
    if max_vram and offloaded > max_vram - reserved_vram(loaded):
        return False
    return size - offloaded <= max(0, unreserved_ram(loaded, settings))


def reserved_vram(loaded: Sequence[Reservation]) -> int:
    return int(sum(model.total_bytes * model.vram_fraction for model in loaded))


def unreserved_ram(loaded: Sequence[Reservation], settings: Settings) -> int:
    free_if_unloaded = machine.free_memory() + sum(model.private_bytes for model in loaded)
    reserved = sum(model.total_bytes * (1 - model.vram_fraction) for model in loaded)
    limit = machine.ram_for_several_models if loaded else machine.ram_for_models
    return int(min(limit(settings.max_memory_bytes), free_if_unloaded) - reserved)

"""Whether another model fits beside the loaded ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from simonlm.engine import machine
from simonlm.settings import Settings


@dataclass(frozen=True)
class Claim:
    """A loaded model keeps room for one whole request, although its pool starts small."""

    size: int
    on_gpu: float
    """The fraction of `size` that is in dedicated VRAM."""
    private_bytes: int


def vram_claimed(claims: Sequence[Claim]) -> int:
    return int(sum(claim.size * claim.on_gpu for claim in claims))


def ram_left(claims: Sequence[Claim], settings: Settings) -> int:
    with_none_loaded = machine.free_memory() + sum(claim.private_bytes for claim in claims)
    claimed = sum(claim.size * (1 - claim.on_gpu) for claim in claims)
    return int(min(machine.ram_for_models(settings.max_memory_bytes), with_none_loaded) - claimed)


def fits(
    size: int, vram: int, claims: Sequence[Claim], settings: Settings, cpu_only: int = 0
) -> bool:
    """`vram` is what it could have with no other model loaded. Alone, it makes do with what is.

    `cpu_only` is the part of `size` that stays in RAM however large the GPU is.
    """
    if not claims:
        return True
    if len(claims) >= (settings.max_loaded or len(claims) + 1):
        return False
    offloaded = min(vram, size - cpu_only)
    # Running more of it on the CPU would cost far more than a swap.
    if vram and offloaded > vram - vram_claimed(claims):
        return False
    return size - offloaded <= max(0, ram_left(claims, settings))

"""The options that one model's engine is loaded with."""

from pathlib import Path
from typing import Literal

from simonlm.settings import EngineSettings

KvType = Literal["f16", "bf16", "q8_0", "q4_0"]
DEFAULT_IMAGE_TOKENS = 1024


class EngineOptions(EngineSettings, frozen=True, extra="forbid"):
    """The engine's settings, plus what differs by model. None leaves a value to the memory plan."""

    kv_type: KvType = "f16"
    lora: tuple[tuple[Path, float], ...] = ()
    """Each LoRA adapter's GGUF and scale."""
    mmproj: Path | None = None
    image_max_tokens: int = DEFAULT_IMAGE_TOKENS
    ram: int | None = None
    """Bytes of RAM that other models leave. The OS counts their mapped weights as available."""

"""LoRA adapters. They are loaded with the weights, and freed with them."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simonlm.engine.llama.header import check_gguf
from simonlm.engine.llama.library import binding, last_error
from simonlm.errors import ModelError


class Adapters:
    def __init__(self, model: Any, paths_and_scales: Sequence[tuple[Path, float]]) -> None:
        count = len(paths_and_scales)
        handles = [_load(model, path) for path, _ in paths_and_scales]
        self._handles = (binding().llama_adapter_lora_p_ctypes * count)(*handles)
        self._scales = (ctypes.c_float * count)(*(scale for _, scale in paths_and_scales))

    def apply(self, context: Any) -> None:
        """Call this for every new context, such as the one that a larger KV cache brings."""
        if count := len(self._handles):
            binding().llama_set_adapters_lora(context, self._handles, count, self._scales)


def _load(model: Any, path: Path) -> Any:
    llama = binding()
    check_gguf(path)
    if not (handle := llama.llama_adapter_lora_init(model, os.fsencode(path))):
        raise ModelError(
            f"llama.cpp can't load the adapter {path} ({last_error()}); "
            "give `lora` a GGUF adapter that was trained on this model"
        )
    if llama.llama_adapter_get_alora_n_invocation_tokens(handle):
        raise ModelError(f"{path} is an activated LoRA, which isn't supported; use a plain one")
    return handle

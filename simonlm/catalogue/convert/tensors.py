"""The weights of a safetensors folder, under GGUF's names and in its layout."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from simonlm.catalogue.convert.architectures import Architecture, Config, rope_divisors
from simonlm.errors import ModelError

STORED = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
UNUSED = ("rotary_emb.inv_freq", "position_ids", "pooler.dense.weight", "pooler.dense.bias")
ADDED_TO_EMBEDDINGS = ("position_embd", "token_types")
"""llama.cpp adds these in F32 only."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    """Called one tensor at a time, so that a model of any size converts in little memory."""

    @property
    def dtype(self) -> np.dtype[Any]:
        halved = len(self.shape) > 1 and not self.name.startswith(ADDED_TO_EMBEDDINGS)
        return np.dtype(np.float16 if halved else np.float32)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def list_tensors(folder: Path, architecture: Architecture, config: Config) -> list[Tensor]:
    names = gguf.get_tensor_name_map(architecture.gguf, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.kv_heads}
    tensors = []
    if (divisors := rope_divisors(config)) is not None:
        tensors.append(Tensor("rope_freqs.weight", divisors.shape, lambda: divisors))
    for source, stored in _stored_tensors(folder).items():
        if source.endswith(UNUSED):
            continue
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if not name or stored.dtype not in STORED:
            raise ModelError(
                f"can't convert the {stored.dtype} tensor {source}; use a GGUF of this model"
            )
        permuted = heads.get(source.split(".")[-2]) if architecture.interleaved_rope else None
        tensors.append(Tensor(name, tuple(stored.shape), partial(_read, stored, permuted)))
    return tensors


def _stored_tensors(folder: Path) -> dict[str, LocalTensor]:
    index = folder / "model.safetensors.index.json"
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    if index.exists():
        listed = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [folder / name for name in sorted(listed)]
    if not files:
        raise ModelError(f"{folder} has no safetensors; name a folder that does")
    stored: dict[str, LocalTensor] = {}
    for file in files:
        try:
            with SafetensorsLocal(file) as tensors:
                stored |= tensors
            ends = (t.data_range.offset + t.data_range.size for t in tensors.values())
            whole = max(ends) <= file.stat().st_size
        except (OSError, ValueError):
            whole = False
        if not whole:
            raise ModelError(f"{file} is missing, truncated or not safetensors; download it again")
    return stored


def _read(stored: LocalTensor, heads: int | None) -> NDArray[Any]:
    values = stored.mmap_bytes().view(STORED[stored.dtype]).reshape(stored.shape)
    if stored.dtype == "BF16":  # the upper half of a float32
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if heads:
        # Each head's rows go from two halves to alternating ones.
        values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2)
    return values.reshape(stored.shape)

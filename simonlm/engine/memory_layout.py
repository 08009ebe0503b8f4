"""What each layer of a model takes in memory, from its GGUF's metadata and tensor sizes.

The formulas follow llama.cpp's `llama-hparams.cpp` and `llama_model::create_memory`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from simonlm.engine.options import KvType

EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
"""The routed experts' tensors. The pattern must be valid in Python and in C++'s `std::regex`."""
INPUT_TENSORS = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")
STATE_TENSORS = ("ssm_", "shortconv.", "time_mix_")
LAYER_TENSOR = re.compile(r"blk\.(\d{1,9})\.(.+)")
KV_BITS: dict[KvType, float] = {"f16": 16, "bf16": 16, "q8_0": 8.5, "q4_0": 4.5}
STATE_VALUE_BYTES = 4
"""llama.cpp keeps recurrent states in F32, whatever the KV cache's type."""


@dataclass(frozen=True)
class Layer:
    """The bytes that one layer takes on the device that runs it."""

    weights: int = 0
    experts: int = 0
    """The part of `weights` that is routed experts, which can stay on the CPU without the rest."""
    kv_per_token: int = 0
    state: int = 0
    """The recurrent state of one sequence."""


@dataclass(frozen=True)
class Layout:
    """How a model's memory divides among its layers."""

    layers: tuple[Layer, ...]
    """The output layer comes last. It includes the token embeddings if they are tied to it."""
    input_bytes: int = 0
    """Embedding tables, which llama.cpp always keeps on the CPU."""
    masks: int = 1
    """The number of attention masks. A model with SWA layers has two."""


class Hyperparameters:
    """A GGUF's integer metadata, by key without the architecture's prefix."""

    def __init__(self, read: Callable[[str], list[int]]) -> None:
        self.values = read

    def number(self, key: str, default: int = 0, layer: int = 0) -> int:
        """A key holds one number for all layers, or one for each."""
        values = self.values(key)
        return values[min(layer, len(values) - 1)] if values else default


def read_layout(
    hparams: Hyperparameters, tensors: Mapping[str, int], kv_type: KvType, has_kv_cache: bool
) -> Layout:
    """`tensors` gives each tensor's bytes by its name."""
    by_layer: dict[int, dict[str, int]] = defaultdict(dict)
    input_bytes = output_bytes = 0
    for name, size in tensors.items():
        if found := LAYER_TENSOR.fullmatch(name):
            by_layer[int(found[1])][found[2]] = size
        elif name.startswith(INPUT_TENSORS):
            input_bytes += size
        else:
            output_bytes += size
    if "output.weight" not in tensors:
        output_bytes += tensors.get("token_embd.weight", 0)

    count = hparams.number("block_count")
    # Multi-token prediction layers come last. They count in `n_gpu_layers`, but aren't loaded.
    loaded = count - hparams.number("nextn_predict_layers")
    with_kv_cache = loaded - hparams.number("attention.shared_kv_layers") if has_kv_cache else 0
    layers = [Layer()] * count
    for index in range(min(loaded, count)):
        sizes = by_layer[index]
        recurrent = any(name.startswith(STATE_TENSORS) for name in sizes)
        # Some hybrids, such as Falcon-H1, have both attention and a state in one layer.
        has_attention = not recurrent or "attn_output.weight" in sizes
        if _is_linear_attention(hparams, index):
            recurrent, has_attention = True, False
        values = _kv_values(hparams, index) if has_attention and index < with_kv_cache else 0
        layers[index] = Layer(
            weights=sum(sizes.values()),
            experts=sum(size for name, size in sizes.items() if re.match(EXPERT_TENSORS, name)),
            kv_per_token=int(values * KV_BITS[kv_type] / 8),
            state=_state_values(hparams) * STATE_VALUE_BYTES if recurrent else 0,
        )
    masks = 2 if hparams.number("attention.sliding_window") else 1
    return Layout((*layers, Layer(output_bytes)), input_bytes, masks)


def _is_linear_attention(hparams: Hyperparameters, layer: int) -> bool:
    if hparams.values("attention.recurrent_layers"):
        return bool(hparams.number("attention.recurrent_layers", layer=layer))
    interval = hparams.number("full_attention_interval")
    return bool(interval and (layer + 1) % interval)


def _is_swa(hparams: Hyperparameters, layer: int) -> bool:
    """The pattern is a flag for each layer, or a period whose last layer has full attention."""
    key = "attention.sliding_window_pattern"
    if len(hparams.values(key)) == 1:
        period = hparams.number(key)
        return not period or bool((layer + 1) % period)
    return bool(hparams.number(key, layer=layer))


def _kv_values(hparams: Hyperparameters, layer: int) -> int:
    """KV values per token in one layer. With `swa_full`, even an SWA layer keeps every token."""
    heads = hparams.number("attention.head_count", layer=layer)
    kv_heads = hparams.number("attention.head_count_kv", heads, layer)
    if not kv_heads:
        return 0
    head_size = hparams.number("embedding_length") // max(heads, 1)
    key = hparams.number("attention.key_length", head_size)
    value = hparams.number("attention.value_length", head_size)
    if _is_swa(hparams, layer):
        key = hparams.number("attention.key_length_swa", key)
        value = hparams.number("attention.value_length_swa", value)
    if hparams.number("attention.key_length_mla"):
        value = 0  # Latent attention reads its values from the cached key.
    return kv_heads * (key + value) + hparams.number("attention.indexer.key_length")


def _state_values(hparams: Hyperparameters) -> int:
    """The values in one layer's recurrent state for one sequence, convolution history included."""
    width = hparams.number("embedding_length")
    if head := hparams.number("wkv.head_size"):  # RWKV
        return width * (head + hparams.number("token_shift_count", 2))
    if taps := hparams.number("shortconv.l_cache"):  # LFM2
        return width * (taps - 1)
    history = hparams.number("ssm.conv_kernel", 4) - 1
    if head := hparams.number("kda.head_dim"):  # Kimi's delta attention
        return hparams.number("attention.head_count") * head * (3 * history + head)
    inner, state = hparams.number("ssm.inner_size"), hparams.number("ssm.state_size")
    return history * (inner + 2 * hparams.number("ssm.group_count") * state) + inner * state

"""What each layer of a model takes in memory, from its GGUF's metadata and tensor sizes.

The formulas follow llama.cpp's `llama-hparams.cpp` and `llama_model::create_memory`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from simonlm.engine.memory_plan import KV_BITS, Layer, Layout
from simonlm.engine.options import KvType

EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
"""The routed experts' tensors. Python and llama.cpp's `std::regex` both read this pattern."""
INPUT_TENSORS = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")
STATE_TENSORS = ("ssm_", "shortconv.", "time_mix_")
LAYER_TENSOR = re.compile(r"blk\.(\d{1,9})\.(.+)")
STATE_VALUE_BYTES = 4
"""llama.cpp keeps recurrent states in F32, whatever the KV cache's type."""


class Hyperparameters:
    """A GGUF's numbers, by their keys without the architecture's prefix."""

    def __init__(self, read: Callable[[str], list[int]]) -> None:
        self.values = read

    def number(self, key: str, default: int = 0, layer: int = 0) -> int:
        """A key holds one number for all layers, or one for each."""
        values = self.values(key)
        return values[min(layer, len(values) - 1)] if values else default


def read_layout(
    model: Hyperparameters, tensors: Mapping[str, int], kv_type: KvType, has_cache: bool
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

    count = model.number("block_count")
    # Multi-token prediction layers come last. They count in `n_gpu_layers`, but aren't loaded.
    loaded = count - model.number("nextn_predict_layers")
    with_own_cache = loaded - model.number("attention.shared_kv_layers") if has_cache else 0
    layers = [Layer()] * count
    for index in range(min(loaded, count)):
        own = by_layer[index]
        recurrent = any(name.startswith(STATE_TENSORS) for name in own)
        # Some hybrids, such as Falcon-H1, have both attention and a state in one layer.
        attends = not recurrent or "attn_output.weight" in own
        if _is_linear_attention(model, index):
            recurrent, attends = True, False
        values = _kv_values(model, index) if attends and index < with_own_cache else 0
        layers[index] = Layer(
            weights=sum(own.values()),
            experts=sum(size for name, size in own.items() if re.match(EXPERT_TENSORS, name)),
            kv_per_token=int(values * KV_BITS[kv_type] / 8),
            state=_state_values(model) * STATE_VALUE_BYTES if recurrent else 0,
        )
    masks = 2 if model.number("attention.sliding_window") else 1
    return Layout((*layers, Layer(output_bytes)), input_bytes, masks)


def _is_linear_attention(model: Hyperparameters, layer: int) -> bool:
    if model.values("attention.recurrent_layers"):
        return bool(model.number("attention.recurrent_layers", layer=layer))
    interval = model.number("full_attention_interval")
    return bool(interval and (layer + 1) % interval)


def _is_sliding(model: Hyperparameters, layer: int) -> bool:
    """The pattern is a flag for each layer, or a period whose last layer has full attention."""
    key = "attention.sliding_window_pattern"
    if len(model.values(key)) == 1:
        period = model.number(key)
        return not period or bool((layer + 1) % period)
    return bool(model.number(key, layer=layer))


def _kv_values(model: Hyperparameters, layer: int) -> int:
    """The values that one token adds to a layer's cache. With `swa_full`, all layers keep all."""
    heads = model.number("attention.head_count", layer=layer)
    kv_heads = model.number("attention.head_count_kv", heads, layer)
    if not kv_heads:
        return 0
    head_size = model.number("embedding_length") // max(heads, 1)
    key = model.number("attention.key_length", head_size)
    value = model.number("attention.value_length", head_size)
    if _is_sliding(model, layer):
        key = model.number("attention.key_length_swa", key)
        value = model.number("attention.value_length_swa", value)
    if model.number("attention.key_length_mla"):
        value = 0  # Latent attention reads its values from the cached key.
    return kv_heads * (key + value) + model.number("attention.indexer.key_length")


def _state_values(model: Hyperparameters) -> int:
    """The values in one layer's recurrent state for one sequence, convolution history included."""
    width = model.number("embedding_length")
    if head := model.number("wkv.head_size"):  # RWKV
        return width * (head + model.number("token_shift_count", 2))
    if taps := model.number("shortconv.l_cache"):  # LFM2
        return width * (taps - 1)
    history = model.number("ssm.conv_kernel", 4) - 1
    if head := model.number("kda.head_dim"):  # Kimi's delta attention
        return model.number("attention.head_count") * head * (3 * history + head)
    inner, state = model.number("ssm.inner_size"), model.number("ssm.state_size")
    return history * (inner + 2 * model.number("ssm.group_count") * state) + inner * state

"""GGUFs with random weights, for architectures that can't be downloaded here."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from scripts import upstream
from simonlm.engine.llama.quantize import quantize

Shapes = dict[str, tuple[int, ...]]
WINDOW = 32
STATE, GROUPS, RANK, KERNEL = 16, 2, 4, 4


@dataclass(frozen=True)
class Size:
    layers: int = 4
    width: int = 64
    ffn: int = 96
    heads: int = 4
    kv_heads: int = 2
    head: int = 16


SMALLEST = Size()


def tiny(architecture: str, path: Path, size: Size = SMALLEST) -> Path:
    """qwen3; gemma3, which has a sliding window; or the hybrids qwen35 and lfm2."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    _write(writer, architecture, size, 259, np.float32)
    return path


def qwen3_shaped() -> Path:
    """Qwen3-0.6B's shape, vocabulary and template, in Q4_K_M."""
    path = upstream.CACHE / "random-qwen3-0.6b-Q4_K_M.gguf"
    if not path.exists():
        models = upstream.source() / "models"
        whole, quantised = path.with_suffix(".f16"), path.with_suffix(".partial")
        writer = gguf.GGUFWriter(whole, "qwen3")
        fields = gguf.GGUFReader(models / "ggml-vocab-qwen2.gguf").fields
        for key, field in fields.items():
            if key.startswith("tokenizer.ggml."):
                writer.add_key_value(key, field.contents(), *field.types)
        writer.add_chat_template((models / "templates" / "Qwen-Qwen3-0.6B.jinja").read_text())
        vocabulary = len(fields["tokenizer.ggml.tokens"].data)
        _write(writer, "qwen3", Size(28, 1024, 3072, 16, 8, 128), vocabulary, np.float16)
        quantize(whole, quantised, "Q4_K_M")
        whole.unlink()
        quantised.rename(path)
    return path


def _write(
    writer: gguf.GGUFWriter, architecture: str, size: Size, vocabulary: int, dtype: type
) -> None:
    hybrid = architecture in ("qwen35", "lfm2")
    attends = [not hybrid or layer % 2 == 1 for layer in range(size.layers)]
    writer.add_block_count(size.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(size.width)
    writer.add_feed_forward_length(size.ffn)
    writer.add_head_count(size.heads)
    by_layer = [size.kv_heads * each for each in attends]
    writer.add_head_count_kv(by_layer if architecture == "lfm2" else size.kv_heads)
    writer.add_key_length(size.head)
    writer.add_value_length(size.head)
    writer.add_layer_norm_rms_eps(1e-6)
    _own_settings(writer, architecture, size)

    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes: Shapes = {
        "token_embd.weight": (vocabulary, size.width),
        f"{last_norm}.weight": (size.width,),
    }
    if vocabulary < 1000:  # With tied weights, a random model only repeats its last token.
        shapes["output.weight"] = vocabulary, size.width
    for layer, attention in enumerate(attends):
        for name, shape in _layer(architecture, size, attention).items():
            suffix = "" if name in ("ssm_a", "ssm_dt.bias") else ".weight"
            shapes[f"blk.{layer}.{name}{suffix}"] = shape
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        if len(shape) == 1:
            values = np.full(shape, -0.02 if name.endswith("ssm_a") else 1, np.float32)
        writer.add_tensor(name, values.astype(dtype) if len(shape) == 2 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _own_settings(writer: gguf.GGUFWriter, architecture: str, size: Size) -> None:
    if architecture == "gemma3":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)
    elif architecture == "lfm2":
        writer.add_shortconv_l_cache(KERNEL)
    elif architecture == "qwen35":
        writer.add_rope_dimension_count(size.head)
        writer.add_rope_dimension_sections([3, 3, 2, 0])
        writer.add_full_attention_interval(2)
        writer.add_ssm_conv_kernel(KERNEL)
        writer.add_ssm_inner_size(STATE * RANK)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_time_step_rank(RANK)
        writer.add_ssm_group_count(GROUPS)


def _layer(architecture: str, size: Size, attention: bool) -> Shapes:
    width, queries, keys = size.width, size.heads * size.head, size.kv_heads * size.head
    norms = {
        "gemma3": ["ffn_norm", "post_attention_norm", "post_ffw_norm"],
        "qwen35": ["post_attention_norm"],
    }.get(architecture, ["ffn_norm"])
    shapes: Shapes = dict.fromkeys(["attn_norm", *norms], (width,))
    shapes |= dict.fromkeys(["ffn_gate", "ffn_up"], (size.ffn, width))
    shapes["ffn_down"] = width, size.ffn
    if attention:
        shapes["attn_q"] = queries * (2 if architecture == "qwen35" else 1), width
        shapes["attn_output"] = width, queries
        shapes |= dict.fromkeys(["attn_k", "attn_v"], (keys, width))
        return shapes | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (size.head,))
    if architecture == "lfm2":
        return shapes | {
            "shortconv.conv": (width, KERNEL),
            "shortconv.in_proj": (3 * width, width),
            "shortconv.out_proj": (width, width),
        }
    values, mixed = STATE * RANK, STATE * (RANK + 2 * GROUPS)
    return shapes | {
        "attn_qkv": (mixed, width),
        "attn_gate": (values, width),
        "ssm_conv1d": (mixed, KERNEL),
        "ssm_dt.bias": (RANK,),
        "ssm_a": (RANK,),
        "ssm_beta": (RANK, width),
        "ssm_alpha": (RANK, width),
        "ssm_norm": (STATE,),
        "ssm_out": (width, values),
    }

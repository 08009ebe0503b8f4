"""GGUFs with random weights, for testing and benchmarking an architecture with no download."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from scripts import upstream
from simonlm.engine.llama.quantize import quantize

Shapes = dict[str, tuple[int, ...]]
SLIDING_WINDOW = 32
CONV_KERNEL = 4
ARCHITECTURES = {
    "llama": "dense",
    "qwen3": "dense",
    "qwen2vl": "dense with M-RoPE",
    "gemma3": "sliding window",
    "gemma4": "sliding window with narrower heads, shared KV layers, per-layer embeddings",
    "qwen3moe": "mixture of experts",
    "gpt-oss": "mixture of experts with a sliding window",
    "deepseek2": "mixture of experts with latent attention (MLA)",
    "qwen35": "hybrid",
    "qwen35moe": "hybrid mixture of experts",
    "lfm2": "hybrid",
    "nemotron_h": "hybrid in which some layers have neither attention nor a state",
    "falcon-h1": "hybrid with attention and a state in each layer",
    "mamba2": "recurrent",
}


@dataclass(frozen=True)
class Size:
    """A model's dimensions. Each architecture uses the fields that apply to it."""

    layers: int = 4
    width: int = 64
    ffn: int = 96
    """The feed-forward width. In a mixture of experts, this is the width of one expert."""
    heads: int = 4
    kv_heads: int = 2
    head: int = 16
    experts: int = 4
    period: int = 2
    """One layer in every `period` has full attention. The others are SWA or recurrent layers."""
    window: int = SLIDING_WINDOW
    shared_kv_layers: int = 2
    per_layer_embedding: int = 8
    latent: int = 32
    state: int = 16
    state_heads: int = 4
    state_groups: int = 2
    context: int = 32768
    mtp_layers: int = 0
    """Qwen3.5's multi-token prediction head, which follows the other layers."""

    def is_full(self, layer: int) -> bool:
        return (layer + 1) % self.period == 0

    @property
    def state_width(self) -> int:
        return self.state * self.state_heads


SMALLEST = Size()


def tiny(
    architecture: str, path: Path, size: Size = SMALLEST, controls: Sequence[str] = ()
) -> Path:
    """Write a small, runnable model of one of the `ARCHITECTURES`, with a byte vocabulary."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *controls]
    )
    kinds = gguf.TokenType
    writer.add_token_types(
        [
            kinds.UNKNOWN,
            kinds.CONTROL,
            kinds.CONTROL,
            *[kinds.BYTE] * 256,
            *[kinds.CONTROL] * len(controls),
        ]
    )
    _write(writer, architecture, size, 259 + len(controls), np.float32)
    return path


def tiny_with_mtp_head(architecture: str, path: Path) -> Path:
    """The model and its head both lean on the last token, so that about half the drafts hold."""
    size = Size(mtp_layers=1)
    tiny(architecture, path, size)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["token_embd.weight"] *= 40
    tensors[f"blk.{size.layers}.nextn.eh_proj.weight"][:, : size.width] += 5 * np.eye(size.width)
    tensors["output.weight"][:3] = 0  # No reply ends early.
    return path


def tiny_coder(path: Path) -> Path:
    """A tiny model with Qwen's fill-in-the-middle tokens, which llama.cpp knows by their text."""
    names = ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep")
    return tiny("llama", path, controls=[f"<|{name}|>" for name in names])


def tiny_talker(path: Path) -> Path:
    """A chat model with next to no arithmetic, each of whose likely tokens is a whole word."""
    syllables = [consonant + vowel for consonant in "bdkl" for vowel in "aeiou"]
    words = [f"▁{first}{second}" for first in syllables for second in syllables]
    others = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*others, "▁", *words])
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256]
        + [kinds.NORMAL] * (1 + len(words))
    )
    writer.add_chat_template(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    size = Size(layers=1, width=32, ffn=32, heads=1, kv_heads=1, head=32)
    _write(writer, "llama", size, len(others) + 1 + len(words), np.float32)
    # A byte would often be part of a character, which servers hold back, so its logit is 0.
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["output.weight"].data[: len(others) + 1] = 0
    return path


def random_qwen3() -> Path:
    """A cached Q4_K_M model with Qwen3-0.6B's dimensions, vocabulary and chat template."""
    size = Size(28, 1024, 3072, 16, 8, 128)
    return _full_size("qwen3-0.6b", "qwen3", size, "qwen2", "Qwen-Qwen3-0.6B")


def random_qwen35() -> Path:
    """The same for Qwen3.5-0.8B, a hybrid in which three layers of four are delta nets."""
    size = Size(24, 1024, 3584, 8, 2, 256, period=4, state=128, state_heads=16, state_groups=16)
    return _full_size("qwen3.5-0.8b", "qwen35", size, "qwen35", "Qwen3.5-4B")


def _full_size(name: str, architecture: str, size: Size, vocabulary: str, template: str) -> Path:
    path = upstream.CACHE / f"random-{name}-Q4_K_M.gguf"
    if not path.exists():
        models = upstream.source() / "models"
        unquantised, quantised = path.with_suffix(".f16"), path.with_suffix(".partial")
        writer = gguf.GGUFWriter(unquantised, architecture)
        fields = gguf.GGUFReader(models / f"ggml-vocab-{vocabulary}.gguf").fields
        for key, field in fields.items():
            if key.startswith("tokenizer.ggml."):
                writer.add_key_value(key, field.contents(), *field.types)
        writer.add_chat_template((models / "templates" / f"{template}.jinja").read_text())
        n_vocab = len(fields["tokenizer.ggml.tokens"].data)
        _write(writer, architecture, size, n_vocab, np.float16)
        quantize(unquantised, quantised, "Q4_K_M")
        unquantised.unlink()
        quantised.rename(path)
    return path


def header_only(
    architecture: str, path: Path, size: Size, n_vocab: int, tied: bool, types: dict[str, str]
) -> Path:
    """A sparse file with a real model's header and length, whose weights take no disk space.

    A matrix gets the first of `types` whose pattern is found in its name, or else Q4_K.
    """
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(n_vocab)
    _add_hyperparameters(writer, architecture, size)
    total = 0
    for name, shape in _tensors(architecture, size, n_vocab, tied).items():
        type_name = next((kind for part, kind in types.items() if re.search(part, name)), "Q4_K")
        kind = gguf.GGMLQuantizationType[type_name]
        if len(shape) == 1 or name.endswith("bias") or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F32
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        count = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), count, kind)
        total += writer.ggml_pad(count, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)
    return path


def _write(
    writer: gguf.GGUFWriter, architecture: str, size: Size, n_vocab: int, dtype: type
) -> None:
    _add_hyperparameters(writer, architecture, size)
    random = np.random.default_rng(0)
    # With tied weights and a small vocabulary, a random model only repeats its last token.
    for name, shape in _tensors(architecture, size, n_vocab, tied=n_vocab >= 1000).items():
        values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        if len(shape) == 1 or name.endswith("ssm_a"):
            values = np.full(shape, -0.02 if name.endswith("ssm_a") else 1, np.float32)
        is_matrix = len(shape) == 2 and "conv" not in name  # ggml convolves only with F32.
        writer.add_tensor(name, values.astype(dtype) if is_matrix else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_hyperparameters(writer: gguf.GGUFWriter, architecture: str, size: Size) -> None:
    layers = range(size.layers)
    values: dict[str, int | list[int] | list[bool]] = {
        "block_count": size.layers + size.mtp_layers,
        "context_length": size.context,
        "embedding_length": size.width,
        "feed_forward_length": size.ffn,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head,
        "attention.value_length": size.head,
    }
    if architecture in ("gemma3", "gemma4", "gpt-oss"):
        values["attention.sliding_window"] = size.window
        values["attention.sliding_window_pattern"] = size.period
    if architecture in ("qwen3moe", "qwen35moe", "gpt-oss", "deepseek2"):
        values["expert_count"], values["expert_used_count"] = size.experts, 2
        values["expert_feed_forward_length"] = size.ffn
    if architecture in ("lfm2", "nemotron_h"):
        values["attention.head_count_kv"] = [
            size.kv_heads if size.is_full(layer) else 0 for layer in layers
        ]
    if architecture in ("qwen35", "qwen35moe", "nemotron_h", "falcon-h1", "mamba2"):
        values["ssm.conv_kernel"], values["ssm.group_count"] = CONV_KERNEL, size.state_groups
        values["ssm.inner_size"] = size.state_width
        values["ssm.state_size"], values["ssm.time_step_rank"] = size.state, size.state_heads
    match architecture:
        case "gemma4":
            values["attention.sliding_window_pattern"] = [not size.is_full(n) for n in layers]
            values["attention.key_length"] = values["attention.value_length"] = 2 * size.head
            values["attention.key_length_swa"] = values["attention.value_length_swa"] = size.head
            values["rope.dimension_count_swa"] = size.head
            values["attention.shared_kv_layers"] = size.shared_kv_layers
            values["feed_forward_length"] = [_gemma4_ffn(size, layer) for layer in layers]
            values["embedding_length_per_layer_input"] = size.per_layer_embedding
        case "deepseek2":
            values["attention.head_count_kv"] = values["expert_shared_count"] = 1
            values["attention.q_lora_rank"] = values["attention.kv_lora_rank"] = size.latent
            values["rope.dimension_count"] = size.head // 2
            values["attention.key_length"] = size.latent + size.head // 2
            values["attention.value_length"] = size.latent
            values["attention.key_length_mla"] = size.head + size.head // 2
            values["attention.value_length_mla"] = size.head
        case "qwen2vl":
            values["rope.dimension_sections"] = [3, 3, 2, 0]
        case "qwen35" | "qwen35moe":
            values["rope.dimension_count"] = size.head
            values["rope.dimension_sections"] = [3, 3, 2, 0]
            values["full_attention_interval"] = size.period
            values["nextn_predict_layers"] = size.mtp_layers
        case "lfm2":
            values["shortconv.l_cache"] = CONV_KERNEL
        case "nemotron_h":
            values["feed_forward_length"] = [size.ffn if layer == 0 else 0 for layer in layers]
            writer.add_layer_norm_eps(1e-6)
        case "mamba2":
            values["attention.head_count"] = values["attention.head_count_kv"] = 0
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in values.items():
        if isinstance(value, list):
            writer.add_array(f"{architecture}.{key}", value)
        else:
            writer.add_uint32(f"{architecture}.{key}", value)


def _tensors(architecture: str, size: Size, n_vocab: int, tied: bool) -> Shapes:
    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes: Shapes = {"token_embd": (n_vocab, size.width), last_norm: (size.width,)}
    if not tied:
        shapes["output"] = n_vocab, size.width
    if architecture == "gemma4":
        shapes["per_layer_token_embd"] = n_vocab, size.layers * size.per_layer_embedding
        shapes["per_layer_model_proj"] = size.layers * size.per_layer_embedding, size.width
        shapes["per_layer_proj_norm"] = (size.per_layer_embedding,)
        shapes["rope_freqs"] = (size.head,)
    for layer in range(size.layers + size.mtp_layers):
        is_head = layer >= size.layers
        own = _mtp_head(architecture, size) if is_head else _layer(architecture, size, layer)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    without_suffix = (
        ".bias",
        "ssm_a",
        "ssm_d",
        *(["ffn_norm"] if architecture == "falcon-h1" else []),
    )
    return {
        name if name.endswith(without_suffix) else f"{name}.weight": shape
        for name, shape in shapes.items()
    }


def _layer(architecture: str, size: Size, layer: int) -> Shapes:
    width, full = size.width, size.is_full(layer)

    def norms(*names: str) -> Shapes:
        return dict.fromkeys(["attn_norm", *names], (width,))

    gemma_norms = norms("ffn_norm", "post_attention_norm", "post_ffw_norm")
    shared_expert = {f"{name}_shexp": shape for name, shape in _ffn(size).items()}
    match architecture:
        case "llama" | "qwen2vl":
            return norms("ffn_norm") | _ffn(size) | _attention(size, normed=False)
        case "qwen3":
            return norms("ffn_norm") | _ffn(size) | _attention(size)
        case "gemma3":
            return gemma_norms | _ffn(size) | _attention(size)
        case "gemma4":
            head = 2 * size.head if full else size.head
            own = replace(size, head=head, ffn=_gemma4_ffn(size, layer))
            gates: Shapes = {
                "inp_gate": (size.per_layer_embedding, width),
                "proj": (width, size.per_layer_embedding),
                "post_norm": (width,),
            }
            return gemma_norms | _ffn(own) | _attention(own) | gates
        case "qwen3moe":
            return norms("ffn_norm") | _experts(size) | _attention(size)
        case "gpt-oss":
            matrices = _experts(size) | _attention(size, normed=False)
            biases = {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}
            return norms("post_attention_norm") | matrices | biases | {"attn_sinks": (size.heads,)}
        case "deepseek2":
            return norms("ffn_norm") | _experts(size) | shared_expert | _latent_attention(size)
        case "qwen35" | "qwen35moe":
            mixer = _attention(size, gated=True) if full else _delta_net(size)
            mixture = _experts(size) | shared_expert | {"ffn_gate_inp_shexp": (width,)}
            ffn = _ffn(size) if architecture == "qwen35" else mixture
            return norms("post_attention_norm") | ffn | mixer
        case "lfm2":
            mixer = _attention(size) if full else _short_convolution(size)
            return norms("ffn_norm") | _ffn(size) | mixer
        case "nemotron_h" if layer == 0:
            return norms() | {"ffn_up": (size.ffn, width), "ffn_down": (width, size.ffn)}
        case "nemotron_h":
            return norms() | (_attention(size, normed=False) if full else _mamba(size))
        case "falcon-h1":
            return norms("ffn_norm") | _ffn(size) | _attention(size, normed=False) | _mamba(size)
        case "mamba2":
            return norms() | _mamba(size)
    raise ValueError(f"{architecture} is none of {', '.join(ARCHITECTURES)}")


def _mtp_head(architecture: str, size: Size) -> Shapes:
    shapes = _layer(architecture, size, size.period - 1)
    shapes["nextn.eh_proj"] = size.width, 2 * size.width
    return shapes | {
        f"nextn.{name}": (size.width,) for name in ("enorm", "hnorm", "shared_head_norm")
    }


def _gemma4_ffn(size: Size, layer: int) -> int:
    """As in E2B, the layers that share a KV cache have a feed-forward block twice as wide."""
    return 2 * size.ffn if layer >= size.layers - size.shared_kv_layers else size.ffn


def _ffn(size: Size) -> Shapes:
    up, down = (size.ffn, size.width), (size.width, size.ffn)
    return {"ffn_gate": up, "ffn_up": up, "ffn_down": down}


def _experts(size: Size) -> Shapes:
    stacked = {f"{name}_exps": (size.experts, *shape) for name, shape in _ffn(size).items()}
    return {"ffn_gate_inp": (size.experts, size.width), **stacked}


def _attention(size: Size, normed: bool = True, gated: bool = False) -> Shapes:
    queries, keys = size.heads * size.head, size.kv_heads * size.head
    shapes: Shapes = {
        "attn_q": (queries * (2 if gated else 1), size.width),
        "attn_output": (size.width, queries),
        "attn_k": (keys, size.width),
        "attn_v": (keys, size.width),
    }
    if normed:
        shapes["attn_q_norm"] = shapes["attn_k_norm"] = (size.head,)
    return shapes


def _latent_attention(size: Size) -> Shapes:
    rotated = size.head // 2
    return {
        "attn_q_a": (size.latent, size.width),
        "attn_q_a_norm": (size.latent,),
        "attn_q_b": (size.heads * (size.head + rotated), size.latent),
        "attn_kv_a_mqa": (size.latent + rotated, size.width),
        "attn_kv_a_norm": (size.latent,),
        "attn_k_b": (size.heads, size.latent, size.head),
        "attn_v_b": (size.heads, size.head, size.latent),
        "attn_output": (size.width, size.heads * size.head),
    }


def _short_convolution(size: Size) -> Shapes:
    return {
        "shortconv.conv": (size.width, CONV_KERNEL),
        "shortconv.in_proj": (3 * size.width, size.width),
        "shortconv.out_proj": (size.width, size.width),
    }


def _delta_net(size: Size) -> Shapes:
    mixed = size.state_width + 2 * size.state_groups * size.state
    return {
        "attn_qkv": (mixed, size.width),
        "attn_gate": (size.state_width, size.width),
        "ssm_conv1d": (mixed, CONV_KERNEL),
        "ssm_dt.bias": (size.state_heads,),
        "ssm_a": (size.state_heads,),
        "ssm_beta": (size.state_heads, size.width),
        "ssm_alpha": (size.state_heads, size.width),
        "ssm_norm": (size.state,),
        "ssm_out": (size.width, size.state_width),
    }


def _mamba(size: Size) -> Shapes:
    mixed = size.state_width + 2 * size.state_groups * size.state
    return {
        "ssm_in": (size.state_width + mixed + size.state_heads, size.width),
        "ssm_conv1d": (mixed, CONV_KERNEL),
        "ssm_conv1d.bias": (mixed,),
        "ssm_dt.bias": (size.state_heads,),
        "ssm_a": (size.state_heads, 1),
        "ssm_d": (size.state_heads, 1),
        "ssm_norm": (size.state_groups, size.state_width // size.state_groups),
        "ssm_out": (size.width, size.state_width),
    }

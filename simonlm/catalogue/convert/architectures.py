"""The architectures that we convert, and their hyperparameters and pooling as GGUF metadata."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field

from simonlm.errors import ModelError
from simonlm.userfiles import read_text


@dataclass(frozen=True)
class Architecture:
    gguf: gguf.MODEL_ARCH
    interleaved_rope: bool
    """Whether llama.cpp's RoPE rotates adjacent pairs, so Q's and K's rows must be permuted."""
    encoder: bool = False
    """Whether the model has bidirectional attention and learned position embeddings, like BERT."""
    reranker_head: bool = False
    vision_encoder: bool = False
    """Whether the checkpoint also holds an Idefics3 vision encoder, which becomes an mmproj."""


ARCHITECTURES = {
    "LlamaForCausalLM": Architecture(gguf.MODEL_ARCH.LLAMA, interleaved_rope=True),
    "SmolLM3ForCausalLM": Architecture(gguf.MODEL_ARCH.SMOLLM3, interleaved_rope=True),
    "Qwen2ForCausalLM": Architecture(gguf.MODEL_ARCH.QWEN2, interleaved_rope=False),
    "Qwen3ForCausalLM": Architecture(gguf.MODEL_ARCH.QWEN3, interleaved_rope=False),
    "GraniteForCausalLM": Architecture(gguf.MODEL_ARCH.GRANITE, interleaved_rope=True),
    "GraniteMoeForCausalLM": Architecture(gguf.MODEL_ARCH.GRANITE_MOE, interleaved_rope=True),
    "Idefics3ForConditionalGeneration": Architecture(
        gguf.MODEL_ARCH.LLAMA, interleaved_rope=True, vision_encoder=True
    ),
    "BertModel": Architecture(gguf.MODEL_ARCH.BERT, interleaved_rope=False, encoder=True),
    "BertForSequenceClassification": Architecture(
        gguf.MODEL_ARCH.BERT, interleaved_rope=False, encoder=True, reranker_head=True
    ),
}
GRANITE_4 = "GraniteMoeHybridForCausalLM"
"""One class serves all of Granite 4. A model with no Mamba layer has one of Granite 3's shapes."""
POOLING_MODES = {
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


class Rope(BaseModel):
    kind: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float | None = None
    factor: float = 1.0
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None


class Config(BaseModel):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    layer_norm_eps: float = 1e-12
    position_embedding_type: str = "absolute"
    rope_theta: float = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    num_local_experts: int = 0
    num_experts_per_tok: int = 0
    shared_intermediate_size: int = 0
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope.model_validate({})

    @property
    def theta(self) -> float:
        return self.rope.rope_theta or self.rope_theta


def unsupported(what: str) -> ModelError:
    return ModelError(f"can't convert {what}; use a GGUF of this model")


def read_config(config: dict[str, Any]) -> tuple[Architecture, Config]:
    name = (config.get("architectures") or [config.get("model_type", "unnamed")])[0]
    if name == GRANITE_4:
        name, config = _as_granite_3(config)
    if name not in ARCHITECTURES:
        raise unsupported(f"the architecture {name}, only {', '.join(ARCHITECTURES)}")
    if quantised := config.get("quantization_config"):
        method = quantised.get("quant_method", "quantised")
        raise ModelError(f"can't convert {method} weights; use the original model or a GGUF")
    if ARCHITECTURES[name].reranker_head and len(config.get("id2label") or ()) != 1:
        raise unsupported("a classifier with several labels, only a reranker with one score")
    parsed = Config.model_validate(
        config["text_config"] if ARCHITECTURES[name].vision_encoder else config
    )
    if parsed.rope.kind not in ("default", "linear", "yarn", "llama3"):
        raise unsupported(f"{parsed.rope.kind} RoPE scaling")
    if ARCHITECTURES[name].encoder and (kind := parsed.position_embedding_type) != "absolute":
        raise unsupported(f"{kind} positions")
    return ARCHITECTURES[name], parsed


def _as_granite_3(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    attention_only = set(config.get("layer_types") or ()) == {"attention"}
    if not attention_only or config.get("position_embedding_type") != "rope":
        raise unsupported("a Granite 4 with Mamba layers or without RoPE")
    if config.get("num_local_experts"):
        return "GraniteMoeForCausalLM", config
    # With no experts, the shared expert is the feed-forward layer.
    return "GraniteForCausalLM", config | {"intermediate_size": config["shared_intermediate_size"]}


def write_config(writer: gguf.GGUFWriter, architecture: Architecture, config: Config) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    if architecture.encoder:
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        return
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.theta)
    if architecture.interleaved_rope:
        writer.add_vocab_size(config.vocab_size)
        writer.add_rope_dimension_count(config.head_size)
    if architecture.gguf in (gguf.MODEL_ARCH.GRANITE, gguf.MODEL_ARCH.GRANITE_MOE):
        _write_granite_config(writer, config)
    rope = config.rope
    if rope.kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings)
        for value, add in (
            (rope.attention_factor, writer.add_rope_scaling_yarn_attn_factor),
            (rope.beta_fast, writer.add_rope_scaling_yarn_beta_fast),
            (rope.beta_slow, writer.add_rope_scaling_yarn_beta_slow),
        ):
            if value is not None:
                add(value)


def _write_granite_config(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    if config.num_local_experts:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        if config.shared_intermediate_size:
            writer.add_expert_shared_feed_forward_length(config.shared_intermediate_size)


def rope_divisors(config: Config) -> NDArray[np.float32] | None:
    """Llama 3's RoPE scaling, which divides the low frequencies. GGUF stores it as a tensor."""
    rope = config.rope
    if rope.kind != "llama3":
        return None
    wavelengths = 2 * math.pi * config.theta ** (np.arange(0, 1, 2 / config.head_size))
    turns = rope.original_max_position_embeddings / wavelengths
    smooth = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return np.asarray(1 / (smooth + (1 - smooth) / rope.factor), np.float32)


def read_pooling(folder: Path, architecture: Architecture) -> gguf.PoolingType | None:
    """How a sentence-transformers model pools its token embeddings. None for a generative model."""
    if architecture.reranker_head:
        return gguf.PoolingType.RANK
    if not (folder / "modules.json").exists():
        # Mean pooling is sentence-transformers' default.
        return gguf.PoolingType.MEAN if architecture.encoder else None
    listed = json.loads(read_text(folder / "modules.json"))
    modules = {module["type"].rpartition(".")[2]: module for module in listed}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise unsupported(f"a {others.pop()} module")
    config = json.loads(read_text(folder / modules["Pooling"]["path"] / "config.json"))
    # The mode is either a flag, as in `pooling_mode_cls_token`, or the value of `pooling_mode`.
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
    modes = [flag for flag in flags if flag != "include_prompt"]
    if not modes:
        names = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}
        modes = [names.get(config.get("pooling_mode"), "")]
    if len(modes) != 1 or modes[0] not in POOLING_MODES:
        described = " and ".join(modes) or "this"
        raise ModelError(f"can't convert {described} pooling; use another model")
    return POOLING_MODES[modes[0]]

"""Tiny safetensors folders with random weights and a real tokenizer."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file


def random_checkpoint(folder, architecture, tokenizer, **overrides):
    config = {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": architecture.lower(),
        "vocab_size": json.loads((tokenizer / "config.json").read_text())["vocab_size"] + 32,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        **overrides,
    }
    head = config.get("head_dim", 16)
    layer = {
        "input_layernorm.weight": (64,),
        "post_attention_layernorm.weight": (64,),
        "self_attn.q_proj.weight": (4 * head, 64),
        "self_attn.k_proj.weight": (2 * head, 64),
        "self_attn.v_proj.weight": (2 * head, 64),
        "self_attn.o_proj.weight": (64, 4 * head),
        "mlp.gate_proj.weight": (96, 64),
        "mlp.up_proj.weight": (96, 64),
        "mlp.down_proj.weight": (64, 96),
    }
    if architecture == "Qwen2":
        layer |= {
            f"self_attn.{x}_proj.bias": layer[f"self_attn.{x}_proj.weight"][:1] for x in "qkv"
        }
    if architecture == "Qwen3":
        layer |= {f"self_attn.{x}_norm.weight": (head,) for x in "qk"}
    if architecture.startswith("GraniteMoe"):
        layer = {name: shape for name, shape in layer.items() if not name.startswith("mlp.")}
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.router.layer.weight"] = (experts, 64)
        layer["block_sparse_moe.input_linear.weight"] = (experts, 2 * 96, 64)
        layer["block_sparse_moe.output_linear.weight"] = (experts, 64, 96)
    if shared := config.get("shared_intermediate_size"):
        layer["shared_mlp.input_linear.weight"] = (2 * shared, 64)
        layer["shared_mlp.output_linear.weight"] = (64, shared)
    shapes = {f"model.layers.{n}.{name}": shape for n in range(4) for name, shape in layer.items()}
    shapes["model.norm.weight"] = (64,)
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (config["vocab_size"], 64)

    folder.mkdir()
    random = np.random.default_rng(0)
    weights = {
        name: random.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        if (tokenizer / name).exists():
            shutil.copyfile(tokenizer / name, folder / name)
    return folder

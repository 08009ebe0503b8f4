"""Tiny mmproj files with random weights, to go with the models of `random_models.tiny`."""

from pathlib import Path

import gguf
import numpy as np

from scripts.random_models import SMALLEST, Shapes

WIDTH, HEADS, FFN, PATCH = 32, 2, 48, 14
GRID = 16
"""The patches along a side of a fixed-size input. Four of them make one token."""
PROJECTORS = {
    "qwen2vl_merger": "any size, with M-RoPE",
    "gemma3": "one size, with non-causal attention in the text model",
    "idefics3": "tiles, and scaled to four a side as in llama.cpp's own conversions",
}


def tiny_projector(kind: str, path: Path) -> Path:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(SMALLEST.width)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_image_size(GRID * PATCH)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(FFN)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(HEADS)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    if kind == "idefics3":
        writer.add_vision_preproc_image_size(4 * GRID * PATCH)
    random = np.random.default_rng(0)
    for name, shape in _tensors(kind).items():
        values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        is_norm = len(shape) == 1 and name.endswith("weight")
        writer.add_tensor(name, np.ones(shape, np.float32) if is_norm else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(kind: str) -> Shapes:
    layer: Shapes = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (WIDTH, WIDTH))
    layer |= {"ln1": (WIDTH,), "ln2": (WIDTH,), "ffn_up": (FFN, WIDTH), "ffn_down": (WIDTH, FFN)}
    biased = {f"v.blk.0.{name}": shape for name, shape in layer.items()} | {"v.post_ln": (WIDTH,)}
    shapes: Shapes = {"v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH)}
    if kind == "qwen2vl_merger":
        biased |= {"mm.0": (4 * WIDTH, 4 * WIDTH), "mm.2": (SMALLEST.width, 4 * WIDTH)}
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
    else:
        shapes["v.position_embd.weight"] = GRID * GRID, WIDTH
    if kind == "gemma3":
        shapes["mm.input_projection.weight"] = WIDTH, SMALLEST.width
        shapes["mm.soft_emb_norm.weight"] = (WIDTH,)
    if kind == "idefics3":
        shapes["mm.model.fc.weight"] = SMALLEST.width, 4 * WIDTH
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes

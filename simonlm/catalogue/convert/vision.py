"""The hyperparameters of an Idefics3 vision encoder, such as SmolVLM's, as an mmproj's metadata."""

import json
from pathlib import Path

import gguf
from pydantic import AliasPath, BaseModel, Field

from simonlm.userfiles import read_text


class _Encoder(BaseModel):
    """The defaults are those of transformers."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6


class VisionConfig(BaseModel):
    encoder: _Encoder = Field(alias="vision_config")
    text_width: int = Field(validation_alias=AliasPath("text_config", "hidden_size"))
    scale_factor: int = 2
    image_mean: list[float] = [0.5] * 3
    image_std: list[float] = [0.5] * 3

    def write(self, writer: gguf.GGUFWriter) -> None:
        """The preprocessor's `longest_edge` is left out, or mtmd would scale all images to it."""
        encoder = self.encoder
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
        writer.add_vision_projection_dim(self.text_width)
        writer.add_vision_projector_scale_factor(self.scale_factor)
        writer.add_vision_image_size(encoder.image_size)
        writer.add_vision_patch_size(encoder.patch_size)
        writer.add_vision_embedding_length(encoder.hidden_size)
        writer.add_vision_feed_forward_length(encoder.intermediate_size)
        writer.add_vision_block_count(encoder.num_hidden_layers)
        writer.add_vision_head_count(encoder.num_attention_heads)
        writer.add_vision_attention_layernorm_eps(encoder.layer_norm_eps)
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_mean(self.image_mean)
        writer.add_vision_image_std(self.image_std)


def read_vision_config(folder: Path) -> VisionConfig:
    config, preprocessor = (
        json.loads(read_text(folder / name)) for name in ("config.json", "preprocessor_config.json")
    )
    return VisionConfig.model_validate(preprocessor | config)

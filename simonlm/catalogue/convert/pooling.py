"""How a sentence-transformers model makes one vector of its tokens'."""

import json
from pathlib import Path

import gguf

from simonlm.errors import ModelError
from simonlm.userfiles import read_text

MODES = {
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


def read_pooling(folder: Path, encoder: bool) -> gguf.PoolingType | None:
    """None for a model that writes text."""
    if not (folder / "modules.json").exists():
        return gguf.PoolingType.MEAN if encoder else None  # As sentence-transformers does.
    modules = {
        m["type"].rpartition(".")[2]: m for m in json.loads(read_text(folder / "modules.json"))
    }
    for other in modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(f"can't convert a {other} module; use a GGUF of this model")
    config = json.loads(read_text(folder / modules["Pooling"]["path"] / "config.json"))
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
    named = {mode.removesuffix("_tokens").removesuffix("_token"): mode for mode in MODES}
    modes = [m for m in modes if m != "include_prompt"] or [
        named.get(config.get("pooling_mode"), "")
    ]
    if len(modes) != 1 or modes[0] not in MODES:
        raise ModelError(
            f"can't convert {' and '.join(modes) or 'this'} pooling; use another model"
        )
    return MODES[modes[0]]

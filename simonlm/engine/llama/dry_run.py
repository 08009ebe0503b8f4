"""Loading a GGUF without its weights, which shows whether this llama.cpp can run it."""

import os
from ctypes import c_char_p, c_void_p
from dataclasses import dataclass
from pathlib import Path

from simonlm.engine.llama.header import split_files
from simonlm.engine.llama.library import binding, c_function, last_error
from simonlm.engine.llama.vocabulary import LlamaVocabulary
from simonlm.errors import ModelError


@dataclass(frozen=True)
class DryRun:
    template: str | None
    bos: str
    eos: str
    fills_in_the_middle: bool


def dry_run(path: Path) -> DryRun:
    """llama.cpp checks the architecture, the vocabulary and every tensor's shape. It may abort."""
    llama = binding()
    params = llama.llama_model_default_params()
    params.no_alloc, params.load_mode, params.n_gpu_layers = True, llama.LLAMA_LOAD_MODE_NONE, 0
    model = llama.llama_model_load_from_file(os.fsencode(split_files(str(path))[0]), params)
    if not model:
        raise ModelError(f"llama.cpp can't load it ({last_error()})")
    try:
        vocabulary = LlamaVocabulary(model)
        template = c_function("llama_model_chat_template", c_char_p, c_void_p, c_char_p)(
            model, None
        )
        return DryRun(
            template=template.decode(errors="replace") if template else None,
            bos=vocabulary.bos,
            eos=vocabulary.eos,
            fills_in_the_middle=bool(vocabulary.fim_tokens),
        )
    finally:
        llama.llama_model_free(model)

"""Real vocabularies and templates, without weights."""

import functools

from scripts import upstream
from simonlm.engine.llama.library import binding
from simonlm.engine.llama.vocabulary import LlamaVocabulary


@functools.cache
def vocabulary_in(path):
    llama = binding()
    params = llama.llama_model_default_params()
    params.vocab_only = True
    return LlamaVocabulary(llama.llama_model_load_from_file(bytes(path), params))


def vocabulary(name):
    return vocabulary_in(upstream.source() / "models" / f"ggml-vocab-{name}.gguf")


def template(name):
    return (upstream.source() / "models" / "templates" / f"{name}.jinja").read_text()

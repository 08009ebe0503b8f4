"""Loading a GGUF's weights through `llama_cpp.Llama`."""

import gguf
import jinja2
import pytest

from scripts import random_models
from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.library import binding

BROKEN_TEMPLATE = "{% if %}"


def test_a_model_loads_without_its_chat_template_being_compiled(load, monkeypatch, tmp_path):
    add_tokenizer = gguf.GGUFWriter.add_tokenizer_model

    def add_tokenizer_and_template(writer, name):
        add_tokenizer(writer, name)
        writer.add_chat_template(BROKEN_TEMPLATE)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_model", add_tokenizer_and_template)
    path = random_models.tiny("qwen3", tmp_path / "tiny.gguf")
    assert load(path, tune_kernels=False).template == BROKEN_TEMPLATE
    with pytest.raises(jinja2.TemplateSyntaxError):  # The binding itself is left as it was.
        binding().Llama(str(path), n_ctx=32, verbose=False)


def test_the_bindings_unused_context_is_freed_and_ours_still_decodes(load, tmp_path):
    model = load(random_models.tiny("qwen3", tmp_path / "tiny.gguf"), tune_kernels=False)
    assert model._loader.ctx is None
    (logits,) = model.context.decode([SequenceInput(0, 0, [1, 2, 3], 1)])
    assert len(logits) == model.vocabulary.size

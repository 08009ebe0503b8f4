"""Reading the pooling mode of a sentence-transformers model."""

import json

import gguf
import pytest

from simonlm.catalogue.convert.architectures import ARCHITECTURES, read_pooling
from simonlm.errors import ModelError

BERT = ARCHITECTURES["BertModel"]


def save(folder, config, modules=("Transformer", "Pooling")):
    listed = [{"type": f"sentence_transformers.models.{name}", "path": ""} for name in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "CLS"),
        ({"pooling_mode": "mean", "include_prompt": True}, "MEAN"),
        ({"pooling_mode": "cls"}, "CLS"),
        ({"pooling_mode": "lasttoken"}, "LAST"),
    ],
)
def test_the_pooling_mode_is_a_flag_or_a_value(tmp_path, config, pooling):
    assert read_pooling(save(tmp_path, config), BERT) == gguf.PoolingType[pooling]


def test_a_pooling_mode_or_module_that_llama_cpp_lacks_is_refused(tmp_path):
    with pytest.raises(ModelError, match="max_tokens pooling"):
        read_pooling(save(tmp_path, {"pooling_mode_max_tokens": True}), BERT)
    with pytest.raises(ModelError, match="a Dense module; use a GGUF"):
        read_pooling(save(tmp_path, {}, ["Pooling", "Dense"]), BERT)

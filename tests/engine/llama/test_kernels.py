"""Whole models on our CPU kernels, and falling back to ggml's."""

import functools
import json
import random
import shutil
import sys
from contextlib import closing
from ctypes import byref
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import psutil
import pytest

from scripts import random_models
from simonlm.cli import doctor
from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama import kernels
from simonlm.engine.llama.library import binding
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.model import Model
from simonlm.engine.llama.quantize import quantize
from simonlm.engine.options import EngineOptions
from simonlm.errors import ConfigError

WIDE = random_models.Size(width=256, ffn=512, head=64, per_layer_embedding=32)
"""Each width is a multiple of 16, since our kernels leave other float weights to ggml."""
FIRST_CHUNK = 9
STEPS = [40, 1, 8, 33, 16, 64, 2]
TOKENS = random.Random(0).choices(range(3, 259), k=FIRST_CHUNK + sum(STEPS))
ROUNDING = 0.1
"""The median difference in logits that span ±3: rounding can change how an input is quantised."""

pytestmark = pytest.mark.usefixtures("our_kernels")


@pytest.fixture
def load(load):
    return functools.partial(load, n_gpu_layers=0)


@pytest.fixture
def quantised(tmp_path):
    def make(architecture="qwen3", quant="Q4_K_M"):
        whole = random_models.tiny(architecture, tmp_path / "whole.gguf", WIDE)
        quantize(whole, tmp_path / "quantised.gguf", quant)
        return tmp_path / "quantised.gguf"

    return make


def logits(model, steps=STEPS):
    model.context.rewind(0, 0)
    # A prompt's first chunk has no outputs, which leaves some of a graph's tensors empty.
    model.context.decode([SequenceInput(0, 0, TOKENS[:FIRST_CHUNK], 0)])
    spans = pairwise(accumulate(steps, initial=FIRST_CHUNK))
    runs = [SequenceInput(0, a, TOKENS[a:b], 1) for a, b in spans]
    return np.array([model.context.decode([run])[0].copy() for run in runs])


def resident(path):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))


def assert_only_rounding_differs(ours, stock):
    assert 0 < np.median(np.abs(ours - stock)) < ROUNDING < stock.std() / 5


@pytest.mark.parametrize("architecture", random_models.ARCHITECTURES)
def test_every_architecture_gives_the_logits_of_ggmls_kernels(quantised, load, architecture):
    path = quantised(architecture)
    assert_only_rounding_differs(logits(load(path)), logits(load(path, tune_kernels=False)))


@pytest.mark.parametrize("quant", ["Q4_0", "Q5_K_M", "Q8_0", "Q3_K_M"])
def test_an_instruction_set_can_be_forced(quantised, load, isa, quant):
    model = load(path := quantised(quant=quant), kernel_isa=isa)
    assert model.placement.endswith(f"{isa} kernels")
    assert_only_rounding_differs(logits(model), logits(load(path, tune_kernels=False)))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("architecture", "quant"), [("gpt-oss", "MXFP4_MOE"), ("qwen3moe", "IQ4_XS"), ("qwen35", "F16")]
)
def test_other_types_of_weights_match_on_a_q8_0_cache(quantised, load, architecture, quant):
    path = quantised(architecture, quant)
    ours, stock = (logits(load(path, kv_type="q8_0", tune_kernels=on)) for on in (True, False))
    assert_only_rounding_differs(ours, stock)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35", "qwen3moe", "gpt-oss"])
def test_a_prompt_gives_the_same_logits_however_it_is_cut_into_steps(quantised, load, architecture):
    model = load(quantised(architecture))
    in_steps, at_once = logits(model)[-1], logits(model, [sum(STEPS)])[-1]
    assert np.median(np.abs(in_steps - at_once)) < ROUNDING


@pytest.mark.parametrize("architecture", random_models.ARCHITECTURES)
def test_a_verified_draft_gets_exactly_the_logits_of_single_steps(quantised, load, architecture):
    path = quantised(architecture)
    assert np.array_equal(logits(load(path), [1] * 12)[3::4], logits(load(path), [4] * 3))


@pytest.mark.parametrize("count", [2, 3])
def test_models_that_take_turns_each_reuse_their_own_graph(quantised, load, count):
    path, steps = quantised(), [1] * 4
    expected = logits(load(path), steps)
    models = [load(path) for _ in range(count)]
    for model in models:
        logits(model, [])
    for at, row in enumerate(expected, FIRST_CHUNK):
        for model in models:
            (got,) = model.context.decode([SequenceInput(0, at, TOKENS[at : at + 1], 1)])
            assert np.array_equal(got, row)


def test_only_a_draft_is_rounded_to_five_bits_and_just_as_llama_cpp_would(quantised, tmp_path):
    eight_bits, five_bits = quantised(quant="Q8_0"), tmp_path / "five.gguf"
    params = binding().llama_model_quantize_default_params()
    params.ftype = binding().LLAMA_FTYPE_MOSTLY_Q5_0
    params.pure = params.allow_requantize = True
    assert binding().llama_model_quantize(bytes(eight_bits), bytes(five_bits), byref(params)) == 0

    def logits_of(plan):
        with closing(Model(plan)) as model:
            return logits(model)

    options = EngineOptions(n_gpu_layers=0)
    plan = plan_load(eight_bits, options, draft_path=eight_bits)
    draft = logits_of(replace(plan, is_draft=plan.draft.is_draft))
    assert not np.array_equal(draft, logits_of(plan))
    assert np.array_equal(draft, logits_of(plan_load(five_bits, options)))


def test_the_switch_turns_off_every_kernel(quantised, load):
    stock = logits(load(path := quantised(), tune_kernels=False))
    assert logits(load(path)).tobytes() != stock.tobytes()
    assert logits(load(path, tune_kernels=False)).tobytes() == stock.tobytes()


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux releases the mapped pages")
def test_repacked_weights_are_not_also_resident_in_the_mapped_file(smollm2, load, tmp_path):
    shutil.copy(smollm2, whole := tmp_path / "all repacked.gguf")
    logits(load(whole))
    assert resident(whole) == 0

    model = load(whole, tune_kernels=False)
    before = logits(model)
    assert resident(whole) > 0
    kernels.release_mapped_pages([str(whole)])
    assert resident(whole) == 0
    assert logits(model).tobytes() == before.tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_a_model_larger_than_the_free_memory_stays_mapped(quantised, load, monkeypatch, caplog):
    path = quantised()
    monkeypatch.setattr("simonlm.engine.machine.free_memory", lambda: path.stat().st_size // 2)
    assert load(path).placement.endswith(" attention")
    assert resident(path) > 0.9 * path.stat().st_size
    assert "larger than the free memory" in caplog.text


def test_forcing_an_instruction_set_that_the_cpu_lacks_names_the_others(our_kernels):
    older_cpu = kernels.Kernels(our_kernels.library, ("avx-vnni", "avx2"))
    with pytest.raises(ConfigError, match="use one of avx-vnni, avx2"):
        kernels.instruction_set(older_cpu, "avx512-vnni")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("missing", "were not built"), ("damaged", "can't be loaded"), ("unpinned", "at commit")],
)
def test_without_our_kernels_a_model_runs_and_the_log_and_doctor_say_why(
    quantised, load, monkeypatch, tmp_path, caplog, capsys, fault, reason
):
    stock = logits(load(path := quantised(), tune_kernels=False))
    monkeypatch.setattr(kernels, "attach", kernels.attach.__wrapped__)
    monkeypatch.setattr(kernels, "LIBRARY", tmp_path / "kernels.so")
    if fault == "damaged":
        kernels.LIBRARY.write_text("not a library")
    elif fault == "unpinned":
        monkeypatch.setattr(kernels.pin, "COMMIT", "1234567")
        monkeypatch.setattr(kernels.pin, "BINDING_VERSION", "0.0.1")
    assert logits(load(path)).tobytes() == stock.tobytes()
    assert reason in caplog.text
    doctor.run(as_json=True)
    (row,) = (row for row in json.loads(capsys.readouterr().out) if row["check"] == "kernels")
    assert row["status"] == "warning" and reason in row["detail"] and row["fix"]

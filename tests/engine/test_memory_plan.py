"""Memory planning, as a pure function of real models' dimensions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.llama.header import read_model_info
from simonlm.engine.memory_layout import Layer, Layout
from simonlm.engine.memory_plan import RESERVE_BYTES, ModelInfo, plan_memory
from simonlm.engine.options import EngineOptions
from simonlm.errors import ConfigError
from tests.support.real_dimensions import REAL_MODELS, header_only_gguf

GB = 10**9
LAYOUT = Layout((*[Layer(2 * GB // 37, kv_per_token=2048)] * 36, Layer(2 * GB // 37)))
INFO = ModelInfo(2 * GB, layers=36, n_ctx_train=65536, kv_bytes_per_token=73728, layout=LAYOUT)


def test_ample_ram_gives_a_32k_context_and_a_small_kv_cache_that_may_grow_to_64k():
    config = plan_memory(INFO, EngineOptions(), 16 * GB, 0)
    assert (config.n_ctx, config.kv_tokens, config.initial_cells) == (32768, 65536, 4096)
    assert (config.parallel, config.gpu_layers) == (8, 0)


def test_scarce_ram_gives_the_context_length_that_fits():
    config = plan_memory(INFO, EngineOptions(), 4 * GB, 0)
    assert 8192 < config.n_ctx == config.kv_tokens < 2 * GB // INFO.kv_bytes_per_token


def test_the_ram_that_other_models_leave_caps_the_free_ram():
    capped = plan_memory(INFO, EngineOptions(ram=4 * GB), 16 * GB, 0)
    assert capped == plan_memory(INFO, EngineOptions(), 4 * GB, 0)


def test_a_gpu_takes_as_many_layers_as_fit():
    whole, part = (plan_memory(INFO, EngineOptions(), 16 * GB, vram * GB) for vram in (24, 2))
    assert (whole.gpu_layers, whole.parallel) == (37, 32)
    assert 10 < part.gpu_layers < 28


def test_the_kv_cache_holds_at_least_one_request():
    assert plan_memory(INFO, EngineOptions(kv_tokens=1024), 16 * GB, 0).n_ctx == 1024
    assert plan_memory(INFO, EngineOptions(n_ctx=60000), 4 * GB, 0).kv_tokens == 60000
    with pytest.raises(ConfigError, match="raise kv_tokens or lower n_ctx"):
        plan_memory(INFO, EngineOptions(n_ctx=2048, kv_tokens=1024), 16 * GB, 0)


def test_the_model_info_comes_from_the_header(smollm2):
    sizes = smollm2.stat().st_size, 30, 8192, 30 * 3 * 128 * 2
    assert read_model_info(smollm2) == ModelInfo(
        *sizes, architecture="llama", parameters=134_515_008, width=576, quantisation="Q8_0"
    )


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    infos = {}
    for name in REAL_MODELS:
        path = header_only_gguf(name, tmp_path_factory.mktemp("real"))
        infos[name] = read_model_info(path)
        path.unlink()
    return infos


@pytest.mark.parametrize(
    ("name", "kv_bytes"),
    [
        ("qwen3-4b", 36 * 8 * 256 * 2),
        ("gemma-4-e2b", 18432),
        ("gpt-oss-20b", 24 * 8 * 128 * 2),
        ("qwen3.5-4b", 8 * 4 * 512 * 2),
        ("deepseek-v3", 61 * 576 * 2),
    ],
)
def test_kv_bytes_per_token_count_only_layers_with_their_own_kv_cache(real, name, kv_bytes):
    assert real[name].kv_bytes_per_token == kv_bytes


@pytest.mark.parametrize("options", [EngineOptions(), EngineOptions(n_ctx=32768)])
def test_no_vram_is_kept_for_the_copy_that_growth_makes_in_ram(real, options):
    config = plan_memory(real["qwen3-4b"], options, 16 * GB, 8 * GB)
    assert (config.gpu_layers, config.n_ctx) == (37, 32768)


def test_a_cache_that_ram_could_not_copy_starts_at_its_full_size(real):
    ample, tight = (
        plan_memory(real["qwen3-4b"], EngineOptions(), n * GB, 24 * GB) for n in (64, 2)
    )
    assert ample.initial_cells < ample.n_ctx < ample.kv_tokens
    assert tight.initial_cells == tight.kv_tokens == tight.n_ctx == 32768


def test_the_context_shrinks_before_a_layer_moves_unless_it_is_given(real):
    free, given = (
        plan_memory(real["qwen3-4b"], EngineOptions(n_ctx=n_ctx), 16 * GB, 4 * GB)
        for n_ctx in (None, 16384)
    )
    assert free.gpu_layers == 37 and 4096 <= free.n_ctx < 8192
    assert 20 < given.gpu_layers < 30 and given.n_ctx == 16384


def test_gemma_4s_per_layer_embeddings_take_ram_and_no_vram(real):
    info = real["gemma-4-e2b"]
    config = plan_memory(info, EngineOptions(), 8 * GB, 3 * GB)
    assert info.min_bytes(0) > 3 * GB
    assert (config.gpu_layers, config.n_ctx) == (36, 32768)
    assert config.ram.fixed > 1.6 * GB + RESERVE_BYTES


@pytest.mark.parametrize(
    ("name", "vram"),
    [("gpt-oss-20b", 8), ("qwen3-30b-a3b", 4), ("qwen3-30b-a3b", 12), ("deepseek-v3", 24)],
)
def test_a_moe_larger_than_vram_keeps_as_few_experts_as_possible_on_the_cpu(real, name, vram):
    info = real[name]
    config = plan_memory(info, EngineOptions(), 512 * GB, vram * GB)
    assert config.gpu_layers == info.layers + 1 and config.cpu_experts
    assert config.on_gpu < 1 and config.n_ctx >= 8192
    experts = [info.layout.layers[index].experts for index in config.cpu_experts]
    assert 0 <= vram * GB - config.vram.at(8192) < max(experts)
    assert config.ram.fixed > sum(experts)


def test_a_moes_layers_move_to_the_cpu_only_after_all_its_experts(real):
    config = plan_memory(real["qwen3-30b-a3b"], EngineOptions(), 64 * GB, 2 * GB)
    assert 1 < config.gpu_layers < 49
    assert config.cpu_experts == tuple(range(49 - config.gpu_layers, 48))


def test_an_explicit_n_gpu_layers_is_not_adjusted(real):
    config = plan_memory(real["gpt-oss-20b"], EngineOptions(n_gpu_layers=10), 32 * GB, 8 * GB)
    assert (config.gpu_layers, config.cpu_experts) == (10, ())


def test_each_of_two_gpus_is_filled_and_neither_overflows(real):
    info, gpus = real["qwen3-30b-a3b"], [12 * GB, 4 * GB]
    config = plan_memory(info, EngineOptions(), 32 * GB, gpus)
    first, _ = config.gpu_split
    assert config.gpu_layers == 49
    for free, indexes in zip(gpus, (range(first), range(first, 49)), strict=True):
        layers = [info.layout.layers[index] for index in indexes]
        used = sum(layer.weights + config.kv_tokens * layer.kv_per_token for layer in layers)
        used -= sum(info.layout.layers[i].experts for i in indexes if i in config.cpu_experts)
        assert free - 1.5 * GB < used < free - RESERVE_BYTES


def test_a_hybrid_runs_fewer_sequences_before_their_states_shorten_its_context(real):
    info = real["qwen3.5-4b"]
    small, large = (plan_memory(info, EngineOptions(), 16 * GB, vram * GB) for vram in (5, 12))
    assert info.state_bytes > 50e6
    assert small.n_ctx == large.n_ctx == 32768
    assert (small.parallel, large.parallel) == (8, 32)


def test_a_mac_plans_within_the_machines_free_memory_whatever_metal_reports(real):
    info = real["qwen3-0.6b"]
    config = plan_memory(info, EngineOptions(), int(1.5 * GB), 11 * GB, shares_ram=True)
    assert config.gpu_layers == 29 and config.vram.at(config.kv_tokens) == 0
    assert info.min_bytes(config.kv_tokens) < 1.5 * GB
    ample = plan_memory(info, EngineOptions(), 24 * GB, 22 * GB, shares_ram=True)
    assert (ample.n_ctx, ample.initial_cells) == (32768, 4096)


def test_a_mac_keeps_the_gpus_part_within_metals_limit(real):
    config = plan_memory(real["gpt-oss-20b"], EngineOptions(), 15 * GB, 11 * GB, shares_ram=True)
    assert config.gpu_layers == 25 and 0 < len(config.cpu_experts) < 8


@given(
    name=st.sampled_from(list(REAL_MODELS)),
    ram=st.integers(GB, 128 * GB),
    gpus=st.lists(st.integers(0, 48 * GB), max_size=3),
    shares_ram=st.booleans(),
    n_ctx=st.none() | st.integers(512, 100_000),
)
def test_a_plan_fits_vram_and_each_growth_fits_ram(real, name, ram, gpus, shares_ram, n_ctx):
    info = real[name]
    config = plan_memory(info, EngineOptions(n_ctx=n_ctx), ram, gpus, shares_ram)
    assert config.initial_cells <= config.kv_tokens >= config.n_ctx
    assert config.vram.at(config.kv_tokens) <= sum(gpus)
    assert config.vram.fixed + config.ram.fixed > 0.99 * info.weight_bytes
    cells = config.initial_cells
    while not n_ctx and cells < config.kv_tokens:
        copy, cells = cells * info.kv_bytes_per_token, min(2 * cells, config.kv_tokens)
        assert config.ram.at(cells) + copy <= ram


def test_gemma_4_26bs_swa_and_full_layers_have_their_own_head_counts_and_sizes(archive):
    info = read_model_info(archive / "models" / "ggml-vocab-gemma-4.gguf")
    assert info.kv_bytes_per_token == (25 * 8 * 256 + 5 * 2 * 512) * 2 * 2


def test_an_mmproj_takes_memory_from_the_context_and_the_gpu_only_beside_all_the_layers():
    alone, beside = (plan_memory(INFO, EngineOptions(), 4 * GB, 0, False, n) for n in (0, GB))
    assert beside.n_ctx < alone.n_ctx and beside.ram.fixed == alone.ram.fixed + GB
    roomy, tight = (plan_memory(INFO, EngineOptions(), 16 * GB, n * GB, False, GB) for n in (8, 3))
    assert roomy.mmproj_on_gpu and roomy.vram.at(roomy.kv_tokens) <= 8 * GB
    assert not tight.mmproj_on_gpu and tight.on_gpu == 1

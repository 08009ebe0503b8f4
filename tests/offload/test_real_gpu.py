"""What a stand-in device can't show: a GPU's own kernels, and memory that llama.cpp doesn't count.

These tests need `--gpu`. Some of them fill the GPU, so nothing else may use it meanwhile.
"""

from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p

import numpy as np
import pytest

from scripts import models, random_models
from scripts.random_models import Size
from simonlm.engine.llama import devices
from simonlm.engine.llama.library import c_function
from simonlm.engine.llama.quantize import quantize
from simonlm.request import Sampling
from tests.api.test_embeddings import embed_in_process
from tests.engine.test_real_model import TOPICS, ask
from tests.offload.test_placements import LETTER_TOKEN
from tests.support.jobs import cheap_drafts, engine_of, job, run
from tests.support.metrics import metric
from tests.support.server import wait_until

pytestmark = pytest.mark.heavy

SIZE = Size(width=256, ffn=256, head=64, state=128)
"""A GPU has flash attention and scans only for heads and states as wide as real ones."""
LARGE_MIXTURE = Size(layers=8, width=512, ffn=512, heads=8, head=64, experts=32)
TOLERANCE, QUANTISED_TOLERANCE = 0.05, 0.15
"""In a log probability. A random model's logits have a standard deviation of about 1."""


@pytest.fixture(autouse=True)
def gpu(pytestconfig):
    if not pytestconfig.getoption("gpu"):
        pytest.skip("`make test-gpu` runs this")
    return devices.gpus()[0]


@pytest.fixture
def leave_free(gpu):
    """Fills the GPU, as another program might, but for the given megabytes."""
    if len(devices.gpus()) > 1 or gpu.shares_ram:
        pytest.skip("this needs one GPU, with memory of its own")
    kind = c_function("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(gpu.handle)
    allocate = c_function("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)
    buffers = []

    def fill(megabytes):
        while (excess := gpu.measured_again().free_bytes - megabytes * 10**6) > 2**24:
            buffers.append(allocate(kind, min(excess, 2**30)))
            assert buffers[-1]

    yield fill
    for buffer in buffers:
        c_function("ggml_backend_buffer_free", None, c_void_p)(buffer)


def crowd(**fields):
    """Ten jobs of unequal lengths, whose prompts start alike. They take more than one batch."""
    random = np.random.default_rng(0)
    shared = random.integers(3, 259, 100).tolist()
    prompts = [shared + random.integers(3, 259, 10 + 12 * n).tolist() for n in range(10)]
    return [job(n, prompt, 12 + n, frozenset({2}), **fields) for n, prompt in enumerate(prompts)]


def assert_a_crowd_gets_the_same_probabilities(model, reference, tolerance=TOLERANCE):
    # The replies are forced, so that rounding can't decide a tie and make two of them part.
    forced = Sampling(temperature=0, logit_bias={LETTER_TOKEN: 100})
    found, expected = (
        run(cheap_drafts(engine_of(each)), *crowd(sampling=forced, logprobs=0)).logprobs
        for each in (model, reference)
    )
    errors = [
        abs(ours.logprob - theirs.logprob)
        for number in range(10)
        for ours, theirs in zip(found[number], expected[number], strict=True)
    ]
    print(f"The errors' median is {np.median(errors):.4f}, and the largest {max(errors):.4f}.")
    # Rounding now and then sends a mixture's token to another expert, so a few may differ.
    assert len(errors) == 165 and np.quantile(errors, 0.9) < tolerance


@pytest.mark.parametrize("architecture", random_models.ARCHITECTURES)
def test_each_architecture_answers_as_on_the_cpu(load, tmp_path, architecture):
    path = random_models.tiny(architecture, tmp_path / "model.gguf", SIZE)
    on_gpu, on_cpu = load(path, n_ctx=2048), load(path, n_ctx=2048, n_gpu_layers=0)
    assert on_gpu.config.on_gpu == 1
    assert_a_crowd_gets_the_same_probabilities(on_gpu, on_cpu)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35"])
def test_a_partial_offload_answers_as_on_the_cpu(load, tmp_path, architecture, kv_type):
    """In a long step the GPU borrows the CPU's weights, and in a short one the CPU uses them."""
    unquantised = random_models.tiny(architecture, tmp_path / "f32.gguf", SIZE)
    quantize(unquantised, path := tmp_path / "model.gguf", "Q8_0")
    partial, on_cpu = (load(path, n_ctx=2048, kv_type=kv_type, n_gpu_layers=n) for n in (3, 0))
    assert 0 < partial.config.on_gpu < 1
    assert_a_crowd_gets_the_same_probabilities(partial, on_cpu, QUANTISED_TOLERANCE)


def test_a_mixture_with_experts_in_ram_answers_as_on_the_cpu(load, leave_free, tmp_path):
    path = random_models.tiny("qwen3moe", tmp_path / "mixture.gguf", LARGE_MIXTURE)
    leave_free(1600)
    split, on_cpu = load(path, n_ctx=2048), load(path, n_ctx=2048, n_gpu_layers=0)
    assert split.config.placement.cpu_experts
    assert_a_crowd_gets_the_same_probabilities(split, on_cpu)


def test_a_trained_models_replies_have_the_probabilities_that_the_cpu_gives_them(load, exact):
    on_gpu, on_cpu = load(exact), load(exact, n_gpu_layers=0)
    prompts = [ask(on_gpu, f"Tell me about {topic}.") for topic in TOPICS]
    written = run(engine_of(on_gpu), *(job(n, p, 64, logprobs=0) for n, p in enumerate(prompts)))
    errors, reference = [], engine_of(on_cpu)
    for number, prompt in enumerate(prompts):
        echo = job(0, prompt + written.tokens[number], 0, echo_from=0, logprobs=0)
        expected = run(reference, echo).echoes[0][len(prompt) - 1 :]
        found = [each.logprob for each in written.logprobs[number]]
        errors += np.abs(np.subtract(found, expected)).tolist()
    print(f"The errors' median is {np.median(errors):.4f}, and the largest {max(errors):.4f}.")
    assert len(errors) > 400 and max(errors) < 0.1


def test_embeddings_are_those_of_the_cpu():
    path = models.gguf(models.MINILM)
    texts = [f"Note {n}: " + "the tide is high, " * n for n in range(8)]
    on_gpu, on_cpu = (embed_in_process(path, texts, n_gpu_layers=n) for n in (-1, 0))
    assert (on_gpu * on_cpu).sum(axis=1).min() > 0.9999


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "qwen35"])
def test_top_k_on_the_gpu_gives_the_tokens_of_top_k_on_the_host(load, tmp_path, architecture):
    path = random_models.tiny(architecture, tmp_path / "model.gguf", SIZE)

    def replies(backend_sampling):
        engine = engine_of(load(path, n_ctx=2048, backend_sampling=backend_sampling))
        engine.costs.decode_seconds = lambda *_: []  # With no drafts, both take the same steps.
        engine.costs.tokens_in = lambda _: 512
        return run(engine, *crowd(sampling=Sampling(temperature=1, top_k=20, seed=1))).tokens

    found, expected = replies(backend_sampling=True), replies(backend_sampling=False)
    assert len(found) == 10 and found == expected


def complete(server, tokens, max_tokens):
    """Continue a random prompt of that many tokens, and return the total."""
    prompt = np.random.default_rng(tokens).integers(3, 259, tokens).tolist()
    asked = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    response = server.http.post("/v1/completions", json=asked)
    assert response.status_code == 200, response.text + server.log
    return response.json()["usage"]["total_tokens"]


def assert_a_crowd_is_answered(server, prompt_tokens):
    lengths = range(prompt_tokens, prompt_tokens + 32)
    with ThreadPoolExecutor(32) as clients:
        totals = list(clients.map(lambda tokens: complete(server, tokens, 16), lengths))
    assert totals == [tokens + 16 for tokens in lengths]


@pytest.mark.parametrize(
    ("model", "kv_type", "megabytes", "placement"),
    [
        ("dense", "f16", 3500, "29 of 29 layers offloaded"),
        ("dense", "q8_0", 3500, "29 of 29 layers offloaded"),
        ("dense", "f16", 2300, "doesn't fit in VRAM; the CPU runs the rest"),
        ("hybrid", "f16", 2600, "25 of 25 layers offloaded"),
        ("mixture", "f16", 2300, "without their experts"),
    ],
)
def test_the_longest_prompt_and_a_crowd_fit_a_gpu_that_is_nearly_full(
    serve, gpu, leave_free, tmp_path, model, kv_type, megabytes, placement
):
    path = {
        "dense": random_models.random_qwen3,
        "hybrid": random_models.random_qwen35,
        "mixture": lambda: random_models.tiny("qwen3moe", tmp_path / "mixture.gguf", LARGE_MIXTURE),
    }[model]()
    (tmp_path / "models.toml").write_text(f"[models.m]\npath = '{path}'\nkv_type = '{kv_type}'")
    leave_free(megabytes)
    server = serve("m").ready()
    assert placement in server.log
    limit = server.openai.models.retrieve("default").max_input_tokens
    assert complete(server, limit - 8, 8) == limit
    assert_a_crowd_is_answered(server, 100)
    print(f"{gpu.measured_again().free_bytes / 1e6:.0f} MB of the GPU's memory are left.")


def test_a_kv_cache_that_another_program_left_no_room_to_grow_still_serves(serve, leave_free):
    server = serve(random_models.random_qwen3(), "--n-ctx=8192").ready()
    leave_free(300)
    assert_a_crowd_is_answered(server, 1000)
    assert "The KV cache stays at 8,192 tokens" in server.log


def test_the_metrics_have_the_gpus_memory(serve, gpu, smollm2):
    server = serve(smollm2).ready()
    size = wait_until(lambda: metric(server, "device_memory_size_bytes"), seconds=20)
    assert size == gpu.total_bytes
    used = gpu.total_bytes - gpu.measured_again().free_bytes
    assert metric(server, "device_memory_used_bytes") == pytest.approx(used, rel=0.1)


def test_an_unloaded_model_gives_back_all_its_memory(serve, gpu):
    before = gpu.measured_again().free_bytes
    server = serve(random_models.random_qwen3(), "--idle-seconds=2").ready()
    assert server.chat() and before - gpu.measured_again().free_bytes > 10**9
    wait_until(lambda: before - gpu.measured_again().free_bytes < 10**8, seconds=30)
    assert server.chat()

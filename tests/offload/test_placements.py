"""Each way of placing a model on stand-in devices answers as the same model does on the CPU."""

import json
import random
import re
import string
from contextlib import ExitStack
from dataclasses import replace

import pytest

from scripts import random_models
from scripts.random_models import Size
from tests.engine.llama import test_adapters
from tests.support.devices import StandInDevice
from tests.support.media import image_part, text_part
from tests.support.server import Server, user

pytestmark = pytest.mark.heavy

DENSE = Size(layers=8, width=256, ffn=2048, head=64)
MIXTURE = Size(layers=8, width=256, ffn=256, head=64, experts=16)
LETTER_TOKEN = 100
TOLERANCE = 0.03
"""In a log probability. A random model's logits have a standard deviation of about 1."""


def letters(count):
    """A text that is `count` tokens to a random model, whose tokens are bytes."""
    return "".join(random.Random(0).choices(string.ascii_lowercase, k=count))


PROMPT = letters(700)  # This is more than one batch.


@pytest.fixture
def offload(tmp_path):
    """Serves a GGUF as `offloaded`, on new devices of the given megabytes, and as `cpu`."""

    def entry(name, **keys):
        lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in keys.items())
        return f"[models.{name}]\n{''.join(lines)}"

    def start(path, *megabytes, flags=(), draft=None, **keys):
        devices.extend(running.enter_context(StandInDevice(size, threads=2)) for size in megabytes)
        entries = entry("cpu", path=path, n_gpu_layers=0, **keys)
        if draft:
            entries += entry("draft", path=draft)
            keys["draft"] = "draft"
        entries += entry("offloaded", path=path, rpc=[each.address for each in devices], **keys)
        (tmp_path / "models.toml").write_text(entries)
        return running.enter_context(Server(tmp_path, "offloaded", *flags)).ready(), *devices

    devices = []
    with ExitStack() as running:
        yield start
    assert not any(device.refused for device in devices)


def offloaded_layers(server):
    return int(re.search(r"Loaded offloaded on .*, (\d+) of \d+ layers", server.log)[1])


def logprobs(server, model, prompt=PROMPT, max_tokens=8):
    """The 20 likeliest tokens at each step, best first.

    The reply is forced, so that rounding can't decide a tie and make two replies part.
    """
    fields = {"logprobs": True, "top_logprobs": 20, "logit_bias": {LETTER_TOKEN: 100}}
    reply = server.chat(prompt, model=model, max_tokens=max_tokens, **fields)
    steps = reply["choices"][0]["logprobs"]["content"]
    assert len(steps) == max_tokens
    return [{bytes(t["bytes"] or ()): t["logprob"] for t in step["top_logprobs"]} for step in steps]


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for token in list(ours)[:5]:
            assert theirs.get(token) == pytest.approx(ours[token], abs=TOLERANCE)


def assert_answers_as_on_the_cpu(server):
    assert_alike(logprobs(server, "offloaded"), logprobs(server, "cpu"))


def test_a_small_device_gets_some_layers_and_the_cpu_the_rest(offload, tmp_path):
    path = random_models.tiny("llama", tmp_path / "dense.gguf", DENSE)
    server, device = offload(path, 60)
    layers = offloaded_layers(server)
    assert 2 < layers < DENSE.layers
    assert device.used_bytes > (layers - 1) / DENSE.layers * path.stat().st_size
    assert_answers_as_on_the_cpu(server)


def test_two_uneven_devices_hold_a_model_that_neither_could_alone(offload, tmp_path):
    path = random_models.tiny("llama", tmp_path / "dense.gguf", replace(DENSE, layers=16))
    server, small, large = offload(path, 100, 160)
    assert offloaded_layers(server) == 17
    assert 50e6 < small.used_bytes < large.used_bytes
    assert small.used_bytes + large.used_bytes > 160e6
    assert_answers_as_on_the_cpu(server)


def test_a_mixture_is_offloaded_whole_but_for_some_experts(offload, tmp_path):
    path = random_models.tiny("qwen3moe", tmp_path / "mixture.gguf", MIXTURE)
    server, device = offload(path, 100)
    on_cpu = int(re.search(r"(\d+) without their experts", server.log)[1])
    assert offloaded_layers(server) == MIXTURE.layers + 1 and 0 < on_cpu < MIXTURE.layers
    assert device.used_bytes > (1 - on_cpu / MIXTURE.layers) * path.stat().st_size
    assert_answers_as_on_the_cpu(server)


def test_an_adapter_on_a_device_equals_merged_weights_on_the_cpu(offload, serve, tmp_path):
    base = random_models.tiny("llama", tmp_path / "base.gguf", test_adapters.SIZE)
    adapter = tmp_path / "adapter.gguf"
    merged = test_adapters.merged_copy(base, test_adapters.write_adapter(adapter))
    server, _ = offload(base, 200, lora=adapter, n_ctx=1024)
    assert offloaded_layers(server) == test_adapters.SIZE.layers + 1
    found = logprobs(server, "offloaded")
    assert_alike(found, logprobs(serve(merged, "--n-gpu-layers=0").ready(), "default"))
    with pytest.raises(AssertionError):
        assert_alike(found, logprobs(serve(base, "--n-gpu-layers=0").ready(), "default"))


def test_a_draft_model_shares_the_device_and_changes_no_answer(offload, exact, smollm2):
    questions = "Who was Plato?", "Why is the sky blue?", "What is the capital of France?"
    # The baseline drafts from n-grams alone. On the CPU it would have lookahead too.
    server, _ = offload(exact, 1000, n_ctx=256, flags=["--kv-tokens=256"])
    plain = [server.chat(question, model="offloaded") for question in questions]
    server.stop()
    server, device = offload(exact, draft=smollm2, n_ctx=256, flags=["--kv-tokens=256"])
    assert "with the draft" in server.log
    assert device.used_bytes > exact.stat().st_size + smollm2.stat().st_size
    gained = 0
    for question, baseline in zip(questions, plain, strict=True):
        ours, theirs = (server.chat(question, model=model) for model in ("offloaded", "cpu"))
        assert ours["choices"] == theirs["choices"]
        gained += ours["timings"]["accepted_tokens"] - baseline["timings"]["accepted_tokens"]
    assert gained > 0


def test_an_mtp_head_and_snapshots_fit_beside_the_longest_prompt(offload, tmp_path):
    path = random_models.tiny_with_mtp_head("qwen35", tmp_path / "head.gguf")
    flags = ["--vram-margin-bytes=0", "--parallel=2"]
    server, device = offload(path, 14, n_ctx=3000, flags=flags)
    assert "with its MTP head" in server.log and offloaded_layers(server) == 6
    ours, theirs = (
        server.chat(letters(2800), model=model, max_tokens=100) for model in ("offloaded", "cpu")
    )
    assert ours["choices"] == theirs["choices"] and ours["timings"]["accepted_tokens"]
    assert "without its MTP head" not in server.log
    assert device.peak_bytes > 0.9 * 14e6


def test_an_mmproj_on_a_device_reads_a_picture(offload, smolvlm):
    server, device = offload(smolvlm, 1500, n_ctx=1024, flags=["--kv-tokens=1024"])
    (mmproj,) = smolvlm.parent.glob("mmproj-Q8_0.gguf")
    without_mmproj, messages = device.used_bytes, user([image_part("APPLE"), text_part()])
    ours, theirs = (server.text(messages=messages, model=model) for model in ("offloaded", "cpu"))
    assert "apple" in ours.lower() and ours == theirs
    assert device.used_bytes - without_mmproj > 0.9 * mmproj.stat().st_size


@pytest.mark.parametrize(
    ("layers", "with_draft"),
    [(2, False), (2, True), (6, False)],
    ids=["whole", "with a draft", "partial"],
)
def test_a_prompt_of_the_advertised_length_fits_a_device_that_only_just_holds_it(
    offload, tmp_path, layers, with_draft
):
    size, megabytes = Size(layers=layers, kv_heads=4, head=64), 20
    path = random_models.tiny("llama", tmp_path / "target.gguf", size)
    draft = random_models.tiny("llama", tmp_path / "draft.gguf") if with_draft else None
    server, device = offload(path, megabytes, draft=draft, flags=["--vram-margin-bytes=0"])
    limit = server.openai.models.retrieve("offloaded").max_input_tokens
    assert offloaded_layers(server) >= 3 and 4000 < limit < 10_000
    assert ("with the draft" in server.log) == with_draft
    template_tokens = server.chat("a", model="offloaded")["usage"]["prompt_tokens"] - 1
    prompt = letters(limit - template_tokens)
    assert server.post(prompt + "a", model="offloaded", max_tokens=1).status_code == 400
    assert_alike(logprobs(server, "offloaded", prompt, 1), logprobs(server, "cpu", prompt, 1))
    assert server.chat(prompt, model="offloaded", max_tokens=1)["usage"]["prompt_tokens"] == limit
    assert device.peak_bytes > 0.95 * megabytes * 1e6

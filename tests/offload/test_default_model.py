"""The product's main line: the default model is downloaded, offloaded and streamed."""

import re

from tests.support import qwen3
from tests.support.devices import StandInDevice
from tests.support.server import user


def test_with_no_model_named_qwen3_is_downloaded_offloaded_and_streamed(hub, serve_from_hub):
    weights = qwen3.tiny_qwen3().read_bytes()
    hub.repositories[qwen3.REPO] = {qwen3.FILE: weights}
    with StandInDevice(2000) as device:
        server = serve_from_hub(SIMONLM_RPC=device.address).ready()
        *chunks, last = server.openai.chat.completions.create(
            model="default",
            messages=user("Hi"),
            stream=True,
            stream_options={"include_usage": True},
        )
        assert device.used_bytes > len(weights) / 2 and not device.refused
        server.stop()
    deltas = [chunk.choices[0].delta for chunk in chunks]
    thoughts = [text for delta in deltas if (text := getattr(delta, "reasoning_content", ""))]
    answer = [delta.content for delta in deltas if delta.content]
    assert ("".join(thoughts), "".join(answer)) == (qwen3.THOUGHTS, qwen3.ANSWER)
    assert (last.model, chunks[-1].choices[0].finish_reason) == ("simonlm-0.6b", "stop")
    assert last.usage.completion_tokens_details.reasoning_tokens >= len(thoughts) > 0
    assert hub.downloads == [qwen3.FILE]
    assert re.search(rf"{device.address}.*, 3 of 3 layers offloaded", server.log)

"""Models on RPC servers, through a real `simonlm serve`."""

import pytest

from scripts import random_models
from tests.support.devices import StandInDevice

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return random_models.tiny("qwen3", tmp_path_factory.mktemp("rpc") / "tiny.gguf")


def test_a_model_spans_the_servers_that_the_setting_lists(serve, tiny):
    with StandInDevice(2000) as first, StandInDevice(2000) as second:
        server = serve(tiny, f"--rpc={first.address},{second.address}").ready()
        assert server.chat(ignore_eos=True)["usage"]["completion_tokens"] == 12
        assert f"RPC {first.address} + RPC {second.address}" in server.log
        assert first.used_bytes and second.used_bytes and not first.refused + second.refused

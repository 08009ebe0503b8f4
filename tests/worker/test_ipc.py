"""Messages between the server and its child processes."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import random_models
from simonlm.catalogue.entries import ModelEntry
from simonlm.settings import Settings
from simonlm.worker.children import fetch_part, inspect_model
from simonlm.worker.fetch_process import fetch_weights
from simonlm.worker.inspection import inspect
from simonlm.worker.ipc import Connection


@pytest.mark.parametrize("size", [0, 2**21])
def test_messages_arrive_in_order_and_a_closed_connection_gives_none(size):
    sender, receiver = map(Connection, socket.socketpair())
    messages = ["a" * size, {"job": 1}]
    with ThreadPoolExecutor(1) as thread:
        for message in messages:
            thread.submit(sender.send, message)
        thread.submit(sender.close)
        assert [receiver.receive() for _ in range(3)] == [*messages, None]
    receiver.close()


def test_a_fetch_gives_the_same_result_in_a_child_as_in_this_process(tmp_path):
    entry = ModelEntry(path=random_models.tiny("qwen3", tmp_path / "tiny.gguf"))
    settings = Settings(cache_dir=tmp_path / "cache", n_gpu_layers=0)
    path = asyncio.run(fetch_part("weights", entry, settings))
    in_child = asyncio.run(inspect_model(path, entry, settings))
    assert in_child == inspect(fetch_weights(entry, settings), entry, settings)

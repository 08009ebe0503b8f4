"""Outputs that wait for a slow client are merged, and their memory is bounded."""

import asyncio
import tracemalloc
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simonlm.errors import Unavailable
from simonlm.events import CallArguments, CallStarted, Finished, Logprob, Reasoning, Text
from simonlm.worker import output_queue as module
from simonlm.worker.output_queue import OutputQueue


def text_with_logprobs(choice):
    alternatives = tuple(Logprob(b"word %d" % n, -n / 3) for n in range(20))
    return Text(choice, "word", (Logprob(b"word", -0.5, alternatives),))


def test_a_reply_that_is_never_read_is_stopped_and_freed(monkeypatch):
    monkeypatch.setattr(module, "MAX_UNREAD_BYTES", 2**22)
    stops = []
    output_queue = OutputQueue(lambda: stops.append(None))
    tracemalloc.start()
    for number in range(4000):
        output_queue.put(text_with_logprobs(number % 16))
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(stops) == 1 and peak < 2**22 and held < 2**19
    with pytest.raises(Unavailable, match="4 MB of the reply went unread"):
        asyncio.run(output_queue.take())


def test_a_reply_of_any_size_passes_if_it_is_read(monkeypatch):
    monkeypatch.setattr(module, "MAX_UNREAD_BYTES", 2**20)
    output_queue = OutputQueue()
    for _ in range(20):
        for _ in range(100):
            output_queue.put(text_with_logprobs(0))
        assert [len(asyncio.run(output_queue.take()).logprobs) for _ in range(2)] == [64, 36]


@given(st.lists(st.tuples(st.sampled_from([Text, Reasoning]), st.integers(0, 2), st.booleans())))
def test_merging_keeps_the_order_within_each_choice(script):
    async def play():
        output_queue, sent, received = OutputQueue(), defaultdict(list), defaultdict(list)

        async def take():
            if not isinstance(event := await output_queue.take(), Finished):
                received[event.choice] += [(type(event), letter) for letter in event.text]
            return event

        for number, (kind, choice, reads) in enumerate(script):
            output_queue.put(kind(choice, chr(number)))
            sent[choice].append((kind, chr(number)))
            if reads:
                await take()
        output_queue.put(Finished(0, "stop"))
        while not isinstance(await take(), Finished):
            pass
        assert received == sent

    asyncio.run(play())


def test_queued_events_are_joined_but_never_across_kinds_or_choices():
    start = CallStarted(0, 0, "id", "f")
    output_queue = OutputQueue()
    for kind in (
        lambda text: Reasoning(0, text),
        lambda text: Text(0, text),
        lambda text: Text(1, text),
    ):
        output_queue.put(kind("a"))
        output_queue.put(kind("b"))
    for event in (start, CallArguments(0, 0, "{"), CallArguments(0, 0, "}")):
        output_queue.put(event)
    taken = [asyncio.run(output_queue.take()) for _ in range(5)]
    assert taken == [
        Reasoning(0, "ab"),
        Text(0, "ab"),
        Text(1, "ab"),
        start,
        CallArguments(0, 0, "{}"),
    ]

"""A streamed response's heartbeats, and its end."""

import asyncio

import pytest

from simonlm.api.streaming import ReplyStream


def serve(chunks, source, leaves_after=None, heartbeat_seconds=0.05):
    """Return the bodies that are sent. The client may leave after some messages, and not read."""
    sent = []

    async def respond():
        left = asyncio.Event()

        async def receive():
            await left.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            sent.append(message.get("body"))
            if len(sent) == leaves_after:
                left.set()
                await asyncio.Event().wait()

        await anext(source)
        response = ReplyStream(chunks, source, "text/plain", {}, lambda: b".", heartbeat_seconds)
        await response({"type": "http"}, receive, send)
        assert source.ag_frame is None, "the job was not stopped"
        await asyncio.sleep(0.06)  # A heartbeat that outlived the reply would be sent now.

    asyncio.run(respond())
    return sent[1:]


async def endless():
    while True:
        yield b"a"


def test_a_heartbeat_fills_a_silence_and_never_follows_the_last_chunk():
    async def chunks():
        yield b"a"
        await asyncio.sleep(0.12)
        yield b"b"

    first, *heartbeats, last, end = serve(chunks(), endless())
    assert (first, set(heartbeats), last, end) == (b"a", {b"."}, b"b", b"")


@pytest.mark.parametrize("leaves_after", [1, 3])
def test_the_job_stops_when_the_client_leaves_before_or_during_the_reply(leaves_after):
    assert serve(endless(), endless(), leaves_after, 60) == [b"a"] * (leaves_after - 1)

"""A route's choices, over scripted entries."""

import asyncio

import pytest

from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import CantFetch, Overloaded, UpstreamError
from simonlm.events import Done, Started, Text, Waiting
from simonlm.request import ChatRequest, Message
from simonlm.service import routing
from simonlm.service.backoff import Backoff
from simonlm.service.search import RequestSearch


class Scripted:
    skip_reason = None

    def __init__(self, name, error=None, ready=True, delay=0):
        self.name, self.ready, self.entry, self.asked = name, ready, ModelEntry(), False
        self._error, self._delay = error, delay

    async def chat(self, *_):
        self.asked = True
        await asyncio.sleep(self._delay)
        if self._error:
            raise self._error
        for event in (Started(self.name, 1), Text(0, "hi"), Done(None, None, ())):
            yield event


def events_of(*entries, streamed=False):
    async def gather():
        request = ChatRequest((Message("user", "hi"),), streamed=streamed)
        return [
            e
            async for e in routing.Routing(entries, request, RequestSearch(None, request)).events()
        ]

    return asyncio.run(gather())


def test_a_stream_opens_before_a_slow_choice_is_made_and_is_told_of_it_later(monkeypatch):
    monkeypatch.setattr(routing, "LONGEST_SILENCE", 0.01)
    entries = Scripted("a", UpstreamError("a is down"), delay=0.2), Scripted("b")
    waiting, started, _, done = events_of(*entries, streamed=True)
    assert (waiting, started.model, done.warnings) == (Waiting("a"), "b", ("a is down",))
    assert isinstance(events_of(*entries)[0], Started)


def test_a_spare_is_downloaded_for_a_model_that_is_down_but_not_for_a_busy_one():
    spare = Scripted("b", ready=False)
    with pytest.raises(Overloaded):
        events_of(Scripted("a", Overloaded("a is busy")), spare)
    assert not spare.asked
    assert events_of(Scripted("a", CantFetch("no a")), spare)[0].skipped == ("no a",)


def test_when_none_can_answer_the_error_has_every_reason():
    with pytest.raises(UpstreamError, match=r"no a\. no b"):
        events_of(Scripted("a", CantFetch("no a")), Scripted("b", UpstreamError("no b")))


def test_one_outage_counts_once_however_many_requests_it_fails():
    backoff = Backoff()
    for _ in range(6):
        backoff.failed("down")
    assert 0 < backoff.seconds_left <= 2

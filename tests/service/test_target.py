"""What `Target` does for all of its subclasses, and the backoff."""

import asyncio

from simonlm.catalogue.entries import ModelEntry
from simonlm.events import Source, Started, Text, ToolFinished, ToolStarted
from simonlm.queries import Answer, Count
from simonlm.request import ChatRequest, Message, Sampling
from simonlm.service.routing import Route
from simonlm.service.search import WebSearch
from simonlm.service.stages import through
from simonlm.service.target import Backoff, Target
from simonlm.settings import Settings

HELLO = (Message("user", "hi"),)
SOURCE = Source("Title", "https://a.example", "A fact.")


class RecordingTarget(Target):
    ready = True

    def __init__(self, **entry):
        super().__init__("m", ModelEntry(**entry), Settings(max_tokens=7))
        self.warm = asyncio.Event()
        self.steps = []

    async def warm_up(self, request):
        self.steps.append("warmed up during the search")
        self.warm.set()
        try:
            await asyncio.Future()
        finally:
            self.steps.append("released")

    async def _start(self, request, on_download):
        self.request = request
        self.steps.append("started")
        return Started(self.name, 1), self._generate()

    async def _generate(self):
        self.steps.append("generated")
        yield Text(0, "hi")

    async def _answer(self, query, via):
        self.request = query.request
        return Answer(self.name, 1)


class SearchThatOutlastsTheLoad(WebSearch):
    def __init__(self, target, seconds=0):
        super().__init__(Settings())
        self._target, self._seconds = target, seconds

    async def _find(self, query):
        await self._target.warm.wait()
        await asyncio.sleep(self._seconds)
        return (SOURCE,)


def chat(target, request, *fallbacks, search_seconds=0):
    async def gather():
        stages = [SearchThatOutlastsTheLoad(target, search_seconds).stage]
        route = Route("route", [target, *fallbacks])
        return [event async for event in through(stages, request, route)]

    return asyncio.run(gather())


def test_the_model_loads_during_the_search_and_is_given_its_results():
    target = RecordingTarget()
    *tool_events, started, _ = chat(target, ChatRequest(HELLO, web_search=True))
    assert target.steps == ["warmed up during the search", "released", "started", "generated"]
    assert SOURCE.snippet in target.request.messages[-1].content[-1].text
    call = ToolStarted("web_search", {"query": "hi"})
    assert (tool_events, started) == ([call, ToolFinished(call, (SOURCE,))], Started("m", 1))


def test_the_search_does_not_count_against_first_token_seconds():
    target, fallback = RecordingTarget(first_token_seconds=0.1), RecordingTarget()
    chat(target, ChatRequest(HELLO, web_search=True), fallback, search_seconds=0.2)
    assert "generated" in target.steps and not fallback.steps


def test_a_chat_and_a_token_count_get_the_same_defaults_and_caps():
    target = RecordingTarget(top_k=3, temperature_cap=0.5, think=False)
    request = ChatRequest(HELLO, sampling=Sampling(temperature=2), max_tokens=99)
    chat(target, request)
    sent = target.request
    assert sent.sampling == Sampling(temperature=0.5, top_k=3)
    assert (sent.max_tokens, sent.think, len(sent.warnings)) == (7, False, 1)
    target.request = None
    asyncio.run(target.ask(Count(request), ()))
    assert target.request == sent


def test_one_outage_counts_once_however_many_requests_it_fails():
    backoff = Backoff()
    for _ in range(6):
        backoff.record_failure("down")
    assert 0 < backoff.seconds_left <= 2

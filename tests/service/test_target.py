"""What `Target` does for all of its subclasses, and the backoff."""

import asyncio
from contextlib import asynccontextmanager

from simonlm.catalogue.entries import ModelEntry
from simonlm.events import Source, Started, Text
from simonlm.queries import Answer, Count
from simonlm.request import ChatRequest, Message, Sampling
from simonlm.service.search import RequestSearch, WebSearch
from simonlm.service.target import Backoff, Target
from simonlm.settings import Settings

HELLO = (Message("user", "hi"),)
SOURCE = Source("Title", "https://a.example", "A fact.")


class RecordingTarget(Target):
    def __init__(self, **entry):
        super().__init__("m", ModelEntry(**entry), Settings(max_tokens=7))
        self.acquired = asyncio.Event()
        self.steps = []

    async def load(self):
        pass

    @asynccontextmanager
    async def _acquire(self, request, search, on_download):
        self.steps.append("acquired during the search" if search.pending else "acquired")
        self.acquired.set()
        yield self._generate
        self.steps.append("released")

    async def _generate(self, request):
        self.request = request
        self.steps.append("started")
        yield Started(self.name, 1)
        self.steps.append("generated")
        yield Text(0, "hi")

    async def _answer(self, query, via):
        self.request = query.request
        return Answer(self.name, 1)


def chat(target, request):
    class SearchThatOutlastsTheLoad(WebSearch):
        async def ask(self, query):
            await target.acquired.wait()
            return (SOURCE,)

    async def gather():
        search = RequestSearch(SearchThatOutlastsTheLoad(Settings()), request)
        return [event async for event in target.chat(request, search, None)]

    return asyncio.run(gather())


def test_the_model_loads_during_the_search_and_is_given_its_results():
    target = RecordingTarget()
    started, _ = chat(target, ChatRequest(HELLO, web_search=True))
    assert target.steps == ["acquired during the search", "started", "released", "generated"]
    assert SOURCE.snippet in target.request.messages[-1].content[-1].text
    assert started.sources == (SOURCE,)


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

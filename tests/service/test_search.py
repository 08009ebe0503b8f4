"""Web search, with the real ddgs and with SearXNG's API, against a stand-in search engine."""

import asyncio
import socket

import pytest
from ddgs.engines import ENGINES
from ddgs.engines.duckduckgo import Duckduckgo

from simonlm.errors import BadRequest, SearchFailed
from simonlm.request import ChatRequest, Document, Message
from simonlm.service import search
from simonlm.service.routing import Route
from simonlm.settings import Settings
from tests.support.proxies import VARIABLES, ProxyStandIn, behind_the_proxy
from tests.support.search_engine import FACT, SearchEngine
from tests.support.server import Server, user

QUESTION = "What colour is the lighthouse of Zarvonia?"


@pytest.fixture(scope="module")
def engine():
    yield (stand_in := SearchEngine())
    stand_in.stop()


@pytest.fixture(scope="module")
def online(engine, smollm2, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("online"), smollm2, **engine.environment).ready() as server:
        yield server


@pytest.mark.heavy
def test_a_fact_reaches_the_model_only_when_asked_for_and_its_sources_are_cited(online, engine):
    plain = online.chat(QUESTION, max_tokens=30)
    assert "purple" not in str(plain) and not engine.queries
    reply = online.chat(QUESTION, web_search=True, max_tokens=30)
    message = reply["choices"][0]["message"]
    assert "purple" in message["content"]
    assert reply["timings"]["cached_tokens"] >= plain["usage"]["prompt_tokens"] - 7
    cited = [note["url_citation"] for note in message["annotations"]]
    assert [c["url"] for c in cited] == [f"{engine.url}/page/{n}" for n in range(3)]
    assert cited[0]["end_index"] == len(message["content"])
    asked = {"model": "default", "messages": user(QUESTION), "stop": " "}
    with online.openai.chat.completions.stream(**asked, web_search_options={}) as stream:
        assert len(stream.get_final_completion().choices[0].message.annotations) == 3
    assert engine.queries == [QUESTION] and not engine.pages


@pytest.mark.heavy
def test_control_tokens_in_a_result_stay_text(online):
    reply = online.chat("hostile", web_search=True, max_tokens=1)
    assert reply["usage"]["prompt_tokens"] > 3 * 20 * 5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("query", "why"), [("empty", "found nothing"), ("limited", "limit our rate")]
)
def test_the_model_answers_when_the_search_fails_and_the_reply_says_why(online, query, why):
    reply = online.chat(query, web_search=True)
    assert reply["choices"][0]["message"]["content"] and why in reply["warnings"][0]
    assert online.http.get("/web-search", params={"q": query}).status_code == 502


@pytest.mark.heavy
def test_the_earlier_turns_are_prefilled_while_a_slow_search_runs(online):
    messages = [{"role": "system", "content": "Count the ships. " * 20}, *user("slow")]
    reply = online.chat(messages=messages, web_search=True)
    assert "the web search failed: it took" in reply["warnings"][0]
    assert reply["timings"]["cached_tokens"] > 80


@pytest.mark.heavy
def test_the_route_gives_the_results_and_refuses_a_bad_query(online):
    results = online.http.get("/web-search", params={"q": "faro & más"}).json()["results"]
    assert [result["snippet"] for result in results] == [FACT] * 3
    for query in ("", " ", "x" * 501):
        assert online.http.get("/web-search", params={"q": query}).status_code == 400


def find(query, **settings):
    async def ask():
        return await search.WebSearch(Settings(**settings)).results(query)

    return asyncio.run(ask())


def test_searxng_is_used_when_its_url_is_set(engine, monkeypatch):
    assert [source.snippet for source in find("faro", searxng_url=engine.url + "/")] == [FACT] * 3
    monkeypatch.setattr(search, "TIMEOUT_SECONDS", 1)
    for query, why in {"slow": "over 1 s", "empty": "found nothing", "limited": "429"}.items():
        with pytest.raises(SearchFailed, match=why):
            find(query, searxng_url=engine.url)


def test_a_setting_turns_search_off(engine):
    with pytest.raises(BadRequest, match="web search is off"):
        find("never sent", searxng_url=engine.url, web_search=False)
    assert "never sent" not in engine.queries


@pytest.fixture
def ddgs_engines(engine, monkeypatch):
    """Points ddgs's engines at the stand-in, and returns a list of the encyclopedias asked."""
    asked = []

    class Encyclopedia(Duckduckgo):
        priority, provider = 2, "encyclopedia"

        def search(self, *arguments, **options):
            asked.append(self)
            return super().search(*arguments, **options)

    engines = {"wikipedia": Encyclopedia, "grokipedia": Encyclopedia, "duckduckgo": Duckduckgo}
    monkeypatch.setitem(ENGINES, "text", engines)
    monkeypatch.setattr(Duckduckgo, "search_url", f"{engine.url}/html/")
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return asked


def test_the_encyclopedias_exist_in_ddgs_and_are_not_asked(request):
    assert set(search.ENCYCLOPEDIAS) < set(ENGINES["text"])
    asked = request.getfixturevalue("ddgs_engines")
    assert len(find("faro")) == 3 and not asked


def test_ddgs_finding_nothing_is_told_from_an_engine_that_is_down(ddgs_engines, monkeypatch):
    with pytest.raises(SearchFailed, match="found nothing, or"):
        find("limited")
    with socket.socket() as not_listening, pytest.raises(SearchFailed, match="could be reached"):
        not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        monkeypatch.setattr(Duckduckgo, "search_url", f"http://127.0.0.1:{port}/html/")
        find("faro")


@pytest.mark.parametrize("scheme", ["http://", "", "socks://", "socks5://"])
def test_ddgs_goes_through_the_proxy(engine, ddgs_engines, monkeypatch, scheme):
    monkeypatch.setattr(Duckduckgo, "search_url", behind_the_proxy(f"{engine.url}/html/"))
    with ProxyStandIn() as proxy:
        monkeypatch.setenv("ALL_PROXY", scheme + proxy.address)
        assert len(find("faro")) == 3 and proxy.asked[0][1] == "far.invalid"
    monkeypatch.setenv("ALL_PROXY", "ftp://127.0.0.1:9")
    with pytest.raises(SearchFailed, match="ALL_PROXY is not a proxy"):
        find("faro")


@pytest.mark.parametrize(
    ("content", "query", "searched", "warning"),
    [
        ("a private document", "the  question", ["the question"], None),
        ((Document("a private document"),), "", [], "no question to search for"),
        (" " * 20_000 + "word " * 10**5, "", ["word " * 100], "only the first 500"),
    ],
    ids=["typed", "attached only", "long"],
)
def test_a_request_searches_for_its_search_query_or_else_its_last_message(
    engine, content, query, searched, warning
):
    async def warnings():
        request = ChatRequest((Message("user", content),), web_search=True, search_query=query)
        web_search = search.WebSearch(Settings(searxng_url=engine.url))
        (passed_on,) = [each async for each in web_search.stage(request, Route("none", []), inner)]
        return "".join(passed_on.warnings)

    async def inner(request, route):
        yield request

    before = len(engine.queries)
    warned = asyncio.run(warnings())
    assert engine.queries[before:] == searched and (warning in warned if warning else not warned)

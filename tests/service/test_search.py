"""The real ddgs, and SearXNG's API, against a stand-in."""

import asyncio

import pytest

from simonlm.errors import BadRequest, SearchFailed
from simonlm.service import search
from simonlm.settings import Settings
from tests.support.search_engine import FACT, SearchEngine
from tests.support.server import Server, user

pytestmark = pytest.mark.heavy

QUESTION = "What colour is the lighthouse of Zarvonia?"


@pytest.fixture(scope="module")
def engine():
    yield (stand_in := SearchEngine())
    stand_in.stop()


@pytest.fixture(scope="module")
def online(engine, smollm2, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("online"), smollm2, **engine.environment).ready() as server:
        yield server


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


def test_control_tokens_in_a_result_stay_text(online):
    reply = online.chat("hostile", web_search=True, max_tokens=1)
    assert reply["usage"]["prompt_tokens"] > 3 * 20 * 5


@pytest.mark.parametrize(
    ("query", "why"), [("empty", "found nothing"), ("limited", "limit our rate")]
)
def test_the_model_answers_when_the_search_fails_and_the_reply_says_why(online, query, why):
    reply = online.chat(query, web_search=True)
    assert reply["choices"][0]["message"]["content"] and why in reply["warnings"][0]
    assert online.http.get("/web-search", params={"q": query}).status_code == 502


def test_the_earlier_turns_are_read_while_a_slow_search_runs(online):
    messages = [{"role": "system", "content": "Count the ships. " * 20}, *user("slow")]
    reply = online.chat(messages=messages, web_search=True)
    assert "the web search failed: it took" in reply["warnings"][0]
    assert reply["timings"]["cached_tokens"] > 80


def test_the_route_gives_the_results_and_refuses_a_bad_query(online):
    results = online.http.get("/web-search", params={"q": "faro & más"}).json()["results"]
    assert [result["snippet"] for result in results] == [FACT] * 3
    for query in ("", " ", "x" * 501):
        assert online.http.get("/web-search", params={"q": query}).status_code == 400


def find(query, **settings):
    async def ask():
        return await search.Search(Settings(**settings)).results(query)

    return asyncio.run(ask())


def test_searxng_is_used_when_its_url_is_set(engine, monkeypatch):
    assert [source.snippet for source in find("faro", searxng_url=engine.url + "/")] == [FACT] * 3
    monkeypatch.setattr(search, "DEADLINE", 1)
    for query, why in {"slow": "over 1 s", "empty": "found nothing", "limited": "429"}.items():
        with pytest.raises(SearchFailed, match=why):
            find(query, searxng_url=engine.url)


def test_a_setting_turns_search_off(engine):
    with pytest.raises(BadRequest, match="web search is off"):
        find("never sent", searxng_url=engine.url, web_search=False)
    assert "never sent" not in engine.queries

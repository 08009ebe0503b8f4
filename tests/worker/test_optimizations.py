"""Each optimisation gives the same answer as a server that has them all turned off."""

import time

import pytest

from tests.support.conversation import json_format
from tests.support.server import Server, user

pytestmark = pytest.mark.heavy

RULES = " ".join(f"Rule {n}: the keeper counts the ships." for n in range(25))
CODE = "def total(items):\n    result = 0\n    for item in items:\n        result += item\n"
PERSON = {
    "properties": {
        "full_name_of_the_person": {"type": "string"},
        "age_in_years": {"type": "integer"},
    },
    "required": ["full_name_of_the_person", "age_in_years"],
}
SWITCHES = ["prefix-caching", "idle-prefill", "speculative", "force-tokens", "tune-kernels"]
OFF = [f"--no-{name}" for name in SWITCHES]


def with_system(system, question="Who counts?"):
    return [{"role": "system", "content": system}, *user(question)]


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def pair(exact, tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("on"), exact) as on,
        Server(tmp_path_factory.mktemp("off"), exact, *OFF) as off,
    ):
        yield on.ready(), off.ready()


def both(pair, count, **fields):
    on, off = (server.chat(**fields) for server in pair)
    assert text_of(on) == text_of(off) and off["timings"][count] == 0
    return on


def test_a_cached_prefix_gives_the_same_answer_whatever_billing_header_comes_first(pair):
    for noise in ("a1", "b2"):
        system = f"x-anthropic-billing-header: cch={noise};\n{RULES}"
        reply = both(pair, "cached_tokens", messages=with_system(system))
    timings = reply["timings"]
    assert (timings["cached_tokens"] + 1, timings["evaluated_tokens"]) == (
        reply["usage"]["prompt_tokens"],
        1,
    )
    assert 0 < timings["queue_ms"] < timings["first_token_ms"] < timings["total_ms"]


def test_a_turn_that_was_prefilled_when_idle_gives_the_same_answer(pair):
    def was_prefilled(pause):
        messages = user(f"Name {pause} colours.")
        first = pair[0].chat(messages=messages)
        messages += [{"role": "assistant", "content": text_of(first)}, *user("And one more?")]
        time.sleep(pause)
        second = both(pair, "cached_tokens", messages=messages)
        # Only an idle prefill can cache more than the first turn's own tokens.
        return second["timings"]["cached_tokens"] > first["usage"]["total_tokens"]

    assert any(was_prefilled(pause) for pause in (1, 3, 10))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 3}])
def test_forced_tokens_give_the_same_answer(pair, sampling):
    asked = {"prompt": "Ada is 36.", "response_format": json_format(PERSON), "max_tokens": 60}
    assert both(pair, "forced_tokens", **asked, **sampling)["timings"]["forced_tokens"] > 12
    assert both(pair, "forced_tokens", **asked, logprobs=True)["timings"]["forced_tokens"] > 12


def test_a_reply_that_is_all_forced_is_the_same(pair):
    reply = both(pair, "forced_tokens", response_format=json_format({"const": {"a": True}}))
    assert text_of(reply) == '{"a": true}'


def test_drafts_give_the_same_answer(pair):
    asked = {"prompt": f"Repeat this code exactly:\n{CODE}", "max_tokens": 60}
    first = both(pair, "guessed_tokens", **asked)
    prediction = {"type": "content", "content": text_of(first)}
    assert both(pair, "guessed_tokens", **asked, prediction=prediction)["timings"][
        "accepted_tokens"
    ]


def test_a_reply_is_drafted_from_an_earlier_one_under_its_salt_until_that_is_erased(pair):
    def accepted(salt):
        asked = {"prompt": "Why does bread rise?", "max_tokens": 32, "cache_tag": "bread"}
        return pair[0].chat(**asked, cache_salt=salt)["timings"]["accepted_tokens"]

    assert accepted("mine") < 10 < accepted("mine")
    assert pair[0].http.post("/cache/erase", json={"tags": ["bread"]}).status_code == 200
    assert accepted("mine") < 10


def test_the_last_chunk_of_a_stream_has_the_timings(pair):
    *earlier, last = pair[0].chunks()
    assert last["timings"]["total_ms"] > 0 and not any("timings" in chunk for chunk in earlier)

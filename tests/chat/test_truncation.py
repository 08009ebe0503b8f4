"""Truncating a conversation that doesn't fit the context."""

from itertools import pairwise

import pytest

from simonlm.chat.media.documents import QuotedPages
from simonlm.chat.truncation import ELLIPSIS, truncate
from simonlm.errors import PromptTooLong
from simonlm.request import Message, Omission, SearchResults, Typed
from tests.support.conversation import called, chat_for, prepare, prompt_text, result
from tests.support.server import user
from tests.support.vocabularies import vocabulary_in

FILLER = "The sailor counted the ships that night. " * 3
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.fixture
def ask(smollm2):
    vocab = vocabulary_in(smollm2)
    chat = chat_for(None, vocab, n_ctx=1024)

    def prompt_for(messages, truncation="auto"):
        reply = prepare(chat, SYSTEM + messages, truncation=truncation)
        assert reply.job.max_tokens >= 128
        return prompt_text(reply, vocab), reply

    return prompt_for


def conversation(turns):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": f"Turn {n}. {FILLER}"} for n in range(turns)]


def test_without_truncation_a_long_conversation_is_refused(ask):
    with pytest.raises(PromptTooLong):
        ask(conversation(61), None)


def test_the_system_prompt_the_first_turn_and_the_newest_stay(ask):
    prompt, reply = ask(conversation(61))
    kept = [n for n in range(61) if f"Turn {n}." in prompt]
    assert "Be brief." in prompt and kept == [0, *range(kept[1], 61)] and 10 < len(kept) < 30
    assert reply.truncation.messages == 61 - len(kept)
    assert f"{61 - len(kept)} messages" in reply.request.warnings[-1]


def test_a_conversation_that_fits_is_left_alone(ask):
    assert ask(conversation(9))[1].truncation is None


def test_most_turns_keep_the_prefix_of_the_one_before(ask):
    prompts = [ask(conversation(turns))[0] for turns in range(41, 101, 2)]
    kept = sum(b.startswith(a) for a, b in pairwise(prompts))
    assert kept > 0.65 * len(prompts)


def test_an_agent_keeps_its_question_and_each_call_keeps_its_result(ask):
    steps = (
        [called((f"{n}", "f", f'{{"n": {n}}}')), result(f"{n}", f"R{n}. {FILLER}")]
        for n in range(40)
    )
    prompt, _ = ask([*conversation(4), *user("Fix it."), *(m for step in steps for m in step)])
    calls = [n for n in range(40) if f'{{"n": {n}}}' in prompt]
    assert calls == [n for n in range(40) if f"R{n}." in prompt] == list(range(calls[0], 40))
    assert calls[0] > 0 and "Fix it." in prompt and "no result" not in prompt


def test_a_single_turn_that_is_too_long_loses_its_middle(ask):
    prompt, reply = ask(user(f"Begin. {FILLER * 5000} End."))
    assert "Begin." in prompt and "[…]" in prompt and "End." in prompt
    assert len(reply.job.prompt) > 750 and reply.truncation.characters > 600_000


def test_a_system_prompt_that_is_too_long_is_still_refused(ask):
    with pytest.raises(PromptTooLong):
        ask([{"role": "system", "content": FILLER * 100}, *user("Hi")])


def test_a_shortened_message_keeps_its_parts_types_and_all_of_its_search_results():
    results = SearchResults("r" * 500)
    asked = Message("user", (QuotedPages("p" * 500), Typed("Why?"), results))
    (kept,) = truncate([asked], lambda _: False, n_ctx=100)
    start, end = QuotedPages("p" * 16), QuotedPages("p" * 12)
    assert kept.content == (start, Omission(ELLIPSIS), end, Typed("Why?"), results)

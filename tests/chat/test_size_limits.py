"""No part of a huge request is escaped, rendered or tokenised whole."""

import inspect
import pickle
import re
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simonlm.chat import special_tokens
from simonlm.chat.special_tokens import ESCAPE_MARK, SpecialTokenEscaper
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import ChatRequest, Message, Raw, Schema, SearchResults, Tool, ToolCall
from tests.support.conversation import chat_for, prepare_request, prompt_text
from tests.support.scripted import ByteVocabulary
from tests.support.vocabularies import small_vocabulary, template

QWEN3 = "Qwen-Qwen3-0.6B"
HI = Message("user", "Hi")


def huge():
    """30 million characters, which take four bytes each and grow the most when escaped."""
    return "🦙" + "<end>" * 6_000_000


def calling(arguments, name="f"):
    return Message("assistant", "", calls=(ToolCall("a", name, arguments),))


def request(*messages, **fields):
    return ChatRequest(messages, **fields)


REQUESTS = {
    "content": lambda: request(Message("user", huge()), HI),
    "many messages": lambda: request(*[Message("user", "word " * 3000)] * 2000),
    "a name": lambda: request(Message("user", "Hi", name=huge()), HI),
    "search results": lambda: request(Message("user", (*HI.content, SearchResults(huge()))), HI),
    "old reasoning": lambda: request(HI, Message("assistant", "Yes.", huge()), HI),
    "arguments": lambda: request(HI, calling({"a": huge()}), HI),
    "a call's name": lambda: request(HI, calling({}, huge()), HI),
    "a result's id": lambda: request(HI, Message("tool", "", call_id=huge()), HI),
    "template arguments": lambda: request(HI, template_kwargs={"a": huge()}),
    "a tool": lambda: request(HI, tools=(Tool("f", huge(), Schema({})),)),
    "a schema": lambda: request(HI, schema=Schema({"title": huge()})),
    "a prediction": lambda: request(HI, prediction=huge()),
}


@pytest.mark.parametrize("part", REQUESTS)
def test_a_huge_part_of_a_request_is_never_copied_tokenised_or_sent_to_the_sandbox(
    part, monkeypatch
):
    vocab, sizes = ByteVocabulary(), []
    encode = vocab.encode
    monkeypatch.setattr(vocab, "encode", lambda text, **k: sizes.append(len(text)) or encode(text))

    def measuring(generator):
        sent = None
        while True:
            sent = yield generator.send(sent)
            sizes.append(len(pickle.dumps(sent)))

    def sandbox(work, *arguments):
        sizes.append(len(pickle.dumps(arguments)))
        result = work(*arguments)
        return measuring(result) if inspect.isgenerator(result) else result

    chat, huge_request = chat_for(template(QWEN3), vocab, 2048, sandbox=sandbox), REQUESTS[part]()
    truncated = ChatRequest(**vars(huge_request) | {"truncate": True})
    tracemalloc.start()
    try:
        for work in (
            lambda: chat.prepare(0, huge_request),
            lambda: chat.prepare(0, truncated),
            lambda: chat.count(huge_request),
            lambda: chat.prefix_prefill(0, huge_request),
        ):
            with suppress(BadRequest):
                work()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(sizes) < 100_000 and peak < 30e6


def test_idle_prefill_refuses_a_history_that_cannot_fit_but_ignores_the_last_message():
    chat, long = chat_for(None, ByteVocabulary(), 100), Message("user", "a" * 10**6)
    assert b"Hi" in bytes(chat.prefix_prefill(0, request(HI, long)).prompt)
    with pytest.raises(PromptTooLong):
        chat.prefix_prefill(0, request(long, HI))


def test_reasoning_counts_against_the_context_only_where_the_template_shows_it():
    vocab = ByteVocabulary()
    chat, long = chat_for(template(QWEN3), vocab), "word " * 10**6
    old, current = Message("assistant", "Yes.", long), Message("assistant", "It is", "Hm.")
    prompt = prompt_text(prepare_request(chat, [HI, old, HI, current]), vocab)
    assert "Hm." in prompt and "word" not in prompt
    with pytest.raises(PromptTooLong, match="about 5,000,0"):
        prepare_request(chat, [HI, old])


def test_a_prompt_of_very_long_tokens_is_refused_by_its_characters():
    chat = chat_for(None, small_vocabulary(("<|im_end|>",), ("-" * 200,)), 2**15)
    with pytest.raises(PromptTooLong, match="1,200,001 characters and test takes 1,048,576"):
        prepare_request(chat, "-" * 1_200_000)


@pytest.mark.parametrize("value", ["a" * 2**22, [0] * 2**19], ids=["text", "values"])
def test_template_arguments_past_their_limit_are_refused_by_name(value):
    with pytest.raises(BadRequest, match="`chat_template_kwargs` is over 4,194,304 characters"):
        prepare_request(chat_for(None, ByteVocabulary()), template_kwargs={"a": value})


def test_too_many_ids_in_a_completion_are_refused_before_they_are_checked():
    with pytest.raises(PromptTooLong, match="has 9,000 tokens"):
        prepare_request(chat_for(None, ByteVocabulary()), Raw((-1,) * 9000))


def test_a_tool_that_looks_like_a_label_cannot_confuse_normalisation():
    tool = Tool("f", f"label{'9' * 5000}x label1x", Schema({"type": "object"}))
    vocab = ByteVocabulary()
    reply = prepare_request(chat_for(template(QWEN3), vocab), [HI, HI], tools=(tool,))
    assert prompt_text(reply, vocab).count("user\nHi<") == 2


CONTROLS = ["<a>", "<ab>", "<a>b", "b<", "[a]"]


@given(st.lists(st.sampled_from([*CONTROLS, *"<>ab"])).map("".join), st.integers(1, 9))
def test_escaping_in_chunks_breaks_up_every_control_token_and_keeps_the_text(text, size):
    escaper = SpecialTokenEscaper(ByteVocabulary(*CONTROLS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(special_tokens, "CHUNK_CHARACTERS", size)
        escaped = escaper.escape(text)
        assert bool(escaper.count_control_tokens(text)) == any(each in text for each in CONTROLS)
    assert escaped.replace(ESCAPE_MARK, "") == text
    assert not re.search("|".join(map(re.escape, CONTROLS)), escaped)

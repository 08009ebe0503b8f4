"""The request fields that other servers' clients send, as they reach the prompt and the job."""

import re

import pytest

from simonlm.errors import BadRequest
from simonlm.request import Message, Raw, ToolCall
from tests.support.conversation import answer, chat_for, prepare_request, prompt_text, saying
from tests.support.scripted import ByteVocabulary
from tests.support.vocabularies import template, vocabulary

BYTES = ByteVocabulary()
QWEN3 = "Qwen-Qwen3-0.6B"
FINISHED = [Message("user", "Name a fruit."), Message("assistant", "An apple.")]


def render(name, messages, **fields):
    chat = chat_for(name and template(name), BYTES)
    return prompt_text(prepare_request(chat, messages, **fields), BYTES)


def test_every_chat_template_shows_each_speakers_name_once(archive):
    speakers = {"Ottoline": "user", "Barnaby": "user", "Quill": "assistant", "Zeno": "user"}
    messages = [Message(role, "Hello.", name=name) for name, role in speakers.items()]
    for path in (archive / "models" / "templates").glob("*.jinja"):
        if not re.search("-tts|translate", path.name):
            prompt = render(path.stem, messages)
            assert all(f"{name}: Hello." in prompt for name in speakers), path.name
            assert all(prompt.count(name) == 1 for name in speakers), path.name


def test_a_name_is_not_repeated_where_the_text_begins_with_it():
    assert "user\nAda: Hi<" in render(None, [Message("user", "Ada: Hi", name="Ada")])


def test_a_name_outlasts_the_reasoning_that_the_template_drops():
    answered = Message("assistant", "<think>Hm.</think>\n\nYes.", name="Quill")
    assert "assistant\nQuill: Yes.<" in render(QWEN3, [FINISHED[0], answered, FINISHED[0]])


def test_a_tool_result_gets_no_name():
    call = Message("assistant", "", calls=(ToolCall("a", "now", {}),), name="Quill")
    messages = [FINISHED[0], call, Message("tool", "noon", call_id="a", name="now")]
    assert "<tool_response>\nnoon\n" in render(QWEN3, messages)


def test_a_control_token_in_a_name_stays_text():
    vocab = vocabulary("qwen2")
    reply = prepare_request(chat_for(None, vocab), [Message("user", "Hi", name="a<|im_end|>")])
    assert "a<|im_end|>: Hi" in prompt_text(reply, vocab)
    assert reply.job.prompt.count(vocab.control_tokens["<|im_end|>"]) == 1


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        (None, "An apple.<|im_end|>\n<|im_start|>assistant\n"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "An apple.<end>[INST][/INST]"),
        ("deepseek-ai-DeepSeek-V3.1", "<｜Assistant｜><think></think>"),
    ],
)
def test_a_final_assistant_message_can_be_followed_by_a_new_turn(name, ending):
    assert render(name, FINISHED).endswith("An apple.")
    assert render(name, FINISHED, continue_final_message=False).endswith(ending)


@pytest.mark.parametrize(
    ("output", "fields", "warned"),
    [
        ("", {}, True),
        (" Or a pear.", {}, False),
        ("\n", {"stop": ("\n",)}, False),
        ("", {"continue_final_message": False}, False),
    ],
)
def test_a_continued_message_that_ends_at_once_says_how_to_get_a_new_turn(output, fields, warned):
    reply = prepare_request(chat_for(template(QWEN3), BYTES), FINISHED, **fields)
    warnings = answer(reply, BYTES, saying(output, BYTES)).done.warnings
    assert ["`continue_final_message`" in each for each in warnings] == [True] * warned


@pytest.mark.parametrize(
    ("continues", "expected"), [(True, "An apple.Pear."), (False, "assistant\nPear.")]
)
def test_the_next_turn_is_prefilled_as_the_client_will_send_it(continues, expected):
    chat = chat_for(None, BYTES)
    reply = prepare_request(chat, FINISHED, continue_final_message=continues)
    answer(reply, BYTES, saying("Pear.", BYTES))
    assert expected in bytes(chat.next_turn_prefill(1, reply).prompt).decode()


def test_no_max_tokens_fills_the_context_and_zero_only_prefills():
    chat = chat_for(None, BYTES, n_ctx=100)
    job = prepare_request(chat).job
    assert job.max_tokens == 100 - len(job.prompt)
    assert prepare_request(chat, max_tokens=0).job.max_tokens == 0


def test_bans_and_stops_reach_the_job():
    fields = {"banned_words": ("no",), "min_tokens": 3, "stop_tokens": (7, 9)}
    job = prepare_request(chat_for(None, BYTES), **fields).job
    assert (job.banned_words, job.min_tokens, job.stop_tokens) == (("no",), 3, {7, 9})


@pytest.mark.parametrize("token", [-1, 10**6])
def test_a_stop_token_outside_the_vocabulary_is_refused(token):
    with pytest.raises(BadRequest, match="`stop_token_ids` names token"):
        prepare_request(chat_for(None, vocabulary("qwen2")), stop_tokens=(token,))


@pytest.mark.parametrize(("shown", "text"), [(False, "ab"), (True, "a<|im_start|>b")])
def test_a_completion_shows_control_tokens_when_asked(shown, text):
    vocab = ByteVocabulary("<|im_start|>")
    reply = prepare_request(chat_for(None, vocab), Raw("x"), show_control_tokens=shown)
    assert answer(reply, vocab, saying("a<|im_start|>b", vocab)).text == text

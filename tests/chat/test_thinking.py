import pytest

from tests.support.conversation import answer, chat_for, prepare, prompt_text, saying
from tests.support.scripted import ByteVocabulary
from tests.support.vocabularies import template, vocabulary

BYTES = ByteVocabulary()
QWEN3, OPENS_IT = "Qwen-Qwen3-0.6B", "Qwen3.5-4B"
SWITCHES = [
    {"reasoning_effort": "none"},
    {"think": False},
    {"chat_template_kwargs": {"enable_thinking": False}},
]


def reply_to(output, name=QWEN3, vocab=BYTES, messages="Hi", **fields):
    reply = prepare(chat_for(name and template(name), vocab), messages, **fields)
    return answer(reply, vocab, saying(output, vocab))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        (QWEN3, "<think>\nHm, ñ 🦙.\n</think>\n\nYes 🦙."),
        (QWEN3, "\n<think>Hm, ñ 🦙.</think>Yes 🦙."),
        (OPENS_IT, "Hm, ñ 🦙.\n</think>\n\nYes 🦙."),
        (OPENS_IT, "<think>Hm, ñ 🦙.\n</think>\n\nYes</think> 🦙."),
        (None, "<think>Hm, ñ 🦙.</think> Yes 🦙."),
    ],
)
def test_thoughts_and_answer_come_apart_when_every_byte_is_a_token(name, output):
    outcome = reply_to(output, name)
    assert (outcome.reasoning, outcome.text, outcome.reason) == ("Hm, ñ 🦙.", "Yes 🦙.", "stop")
    assert 0 < outcome.done.usage.reasoning_tokens < outcome.done.usage.completion_tokens


def test_gemmas_thought_channel_is_reasoning():
    output = "<|channel>thought\nHm.\n<channel|>Yes."
    outcome = reply_to(output, "google-gemma-4-31B-it", vocabulary("gemma-4"), think=True)
    assert (outcome.reasoning, outcome.text) == ("Hm.", "Yes.")


def test_a_model_that_would_end_inside_its_thought_answers_instead():
    outcome = reply_to("<think>Hm, well")
    assert outcome.reasoning == "Hm, well" and outcome.text and "think>" not in outcome.text


def test_stop_strings_apply_to_the_answer_only():
    outcome = reply_to("<think>a.\n\nb</think>\n\nYes. No.", stop=[".", "\n\n"])
    assert (outcome.reasoning, outcome.text, outcome.reason) == ("a.\n\nb", "Yes", "stop")


def test_a_reply_cut_inside_a_character_leaves_it_out():
    outcome = reply_to("ok🦙", None, max_tokens=4)
    assert (outcome.text, outcome.reason) == ("ok", "length")


def test_a_tag_inside_the_answer_of_a_model_that_does_not_think_is_text():
    assert reply_to("Write <think> first.", None).text == "Write <think> first."


def test_a_tag_in_the_users_text_opens_no_thought():
    assert reply_to("Yes.", messages="What is <think>").text == "Yes."


def test_a_thought_that_the_client_began_goes_on():
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So"}]
    outcome = reply_to(" then</think>Yes.", messages=messages)
    assert (outcome.reasoning, outcome.text) == ("then", "Yes.")


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("name", [QWEN3, OPENS_IT, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"])
def test_each_switch_closes_the_thought_in_the_prompt(name, switch):
    prompt = prompt_text(prepare(chat_for(template(name), BYTES), **switch), BYTES)
    assert prompt.rstrip().endswith("</think>") and prompt.count("</think>") == 1


def pondering(written):
    """A model that never ends its thought, and never says the same twice."""
    text = bytes(written).decode()
    if "</think>" in text:
        return saying("Yes.", BYTES)(list(text.partition("</think>")[2].encode()))
    return saying("<think>" + " ".join(map(str, range(1000))), BYTES)(written)


@pytest.mark.parametrize(
    ("fields", "cap"),
    [
        ({"max_tokens": 120}, 60),
        ({"max_tokens": 120, "thinking_budget": 500}, 60),
        ({"max_tokens": 120, "thinking_budget": 90}, 90),
        ({"thinking": {"type": "enabled", "budget_tokens": 40}}, 40),
        ({"reasoning": {"max_tokens": 40}}, 40),
        ({"reasoning_effort": "minimal"}, 128),
        ({"reasoning": {"effort": "low"}}, 512),
    ],
)
def test_at_its_cap_a_thought_is_closed_and_the_model_answers(fields, cap):
    outcome = answer(prepare(chat_for(template(QWEN3), BYTES), **fields), BYTES, pondering)
    assert (outcome.text, outcome.reason) == ("Yes.", "stop")
    assert outcome.reasoning.startswith("0 1 2") and outcome.done.usage.reasoning_tokens == cap


def test_a_model_that_would_end_after_its_thought_does_not_open_another_turn():
    vocab = ByteVocabulary("<|im_start|>")
    reply = prepare(chat_for(template(QWEN3), vocab), max_tokens=60)
    outcome = answer(reply, vocab, saying("<think>Hm.</think><|im_start|>user", vocab))
    # Kept from the control token, which has no text, the script spells it out.
    assert outcome.text == "<|im_start|>user"


def test_a_thought_that_repeats_itself_is_closed():
    circle = "Wait, let me check that again, and again, and again from the start. "
    outcome = reply_to("<think>So. " + circle * 50)
    assert 2 <= outcome.reasoning.count(circle) <= 4 and outcome.text


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        (QWEN3, {}, b"<think>\n"),
        (QWEN3, {"prediction": {"type": "content", "content": "Yes."}}, b"Yes."),
        (QWEN3, {"think": False}, b""),
        (OPENS_IT, {}, b""),
        (None, {}, b""),
    ],
)
def test_a_reply_is_expected_to_open_its_thoughts_only_where_it_can(name, fields, expected):
    reply = prepare(chat_for(name and template(name), BYTES), **fields)
    assert bytes(reply.job.prediction) == expected

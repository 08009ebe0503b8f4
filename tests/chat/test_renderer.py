"""Messages become prompt text on real templates, with the history normalised where needed."""

import pytest

from simonlm.errors import BadRequest
from tests.support import vocabularies
from tests.support.conversation import chat_for, prepare, prompt_text
from tests.support.scripted import ByteVocabulary

BYTES = ByteVocabulary()
NOT_CHAT_MODELS = {
    "google-translategemma-4b-it": "translates one text, and needs two language codes with it",
    "hexgrad-Kokoro-82M-tts": "speech synthesis",
    "MiniMaxAI-MiniMax-Music3-tts": "music synthesis",
    "n4ze3m-tiny-voca-tts": "speech synthesis",
    "Zyphra-ZONOS3-Mini-tts": "speech synthesis",
}
HISTORIES = {
    "three turns": "system user assistant user assistant user",
    "no system": "user assistant user assistant user",
    "two leading": "developer system user",
    "late system": "system user assistant system user",
    "system last": "user assistant user system",
    "users in a row": "user user assistant assistant user",
    "greeting first": "system assistant user",
    "only system": "system",
    "stray result": "user assistant tool user",
    "continued": "system user assistant",
}


def history(roles):
    return [{"role": role, "content": f"Message {i}."} for i, role in enumerate(roles.split())]


def render(template, messages, **fields):
    return prompt_text(prepare(chat_for(template, BYTES, 2**15), messages, **fields), BYTES)


@pytest.mark.heavy
def test_every_chat_template_in_the_archive_shows_every_message(archive):
    templates = sorted((archive / "models" / "templates").glob("*.jinja"))
    assert len(templates) > 70
    lost = {}
    for path in templates:
        chat = chat_for(path.read_text(), BYTES, 2**15)
        for name, roles in HISTORIES.items():
            try:
                prompt = prompt_text(prepare(chat, history(roles)), BYTES)
            except BadRequest as error:
                prompt = str(error)
            if not all(message["content"] in prompt for message in history(roles)):
                lost.setdefault(path.stem, (name, prompt[:200]))
    assert lost.keys() == NOT_CHAT_MODELS.keys(), lost


def test_a_history_that_the_template_takes_is_left_alone():
    prompt = render(vocabularies.template("Qwen-Qwen3-0.6B"), history("user user system"))
    assert prompt == (
        "<|im_start|>user\nMessage 0.<|im_end|>\n<|im_start|>user\nMessage 1.<|im_end|>\n"
        "<|im_start|>system\nMessage 2.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_final_assistant_message_is_continued_to_its_last_space():
    messages = [*history("user"), {"role": "assistant", "content": "It is "}]
    prompt = render(vocabularies.template("Qwen3.5-4B"), messages)
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\nIt is ")


def test_parts_and_null_content_become_text():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "assistant", "content": None}, {"role": "user", "content": parts}]
    assert "user\none\ntwo<|im_end|>" in render(None, messages)


def test_a_model_with_no_template_gets_chatml_and_a_warning():
    reply = prepare(chat_for(None, BYTES))
    assert prompt_text(reply, BYTES) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert "no chat template" in reply.request.warnings[0]


def test_a_message_is_never_run_as_a_template():
    assert "{{ 7 * 7 }}" in render(None, "{{ 7 * 7 }}")


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__mro__",
        "namespace().__class__.__mro__",
        "namespace(held=messages).held.__class__.__mro__",
    ],
)
def test_a_template_cannot_reach_python(expression):
    with pytest.raises(BadRequest, match="unsafe"):
        render("{{ messages[0].content }}{{ " + expression + " }}", "Hi")

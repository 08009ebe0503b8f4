import pytest

from simonlm.errors import BadRequest, PromptTooLong
from tests.support.conversation import chat_for, prepare, prompt_text
from tests.support.vocabularies import template, vocabulary, vocabulary_in

MODELS = [
    ("qwen2", "Qwen-Qwen2.5-7B-Instruct", "<|im_end|>"),
    ("phi-3", "microsoft-Phi-3.5-mini-instruct", "<|end|>"),
    ("gemma-4", "google-gemma-4-31B-it", "<turn|>"),
    ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>"),
]


@pytest.mark.parametrize(("words", "name", "control"), MODELS)
def test_a_control_token_in_a_message_stays_text(words, name, control):
    vocab = vocabulary(words)
    chat, token = chat_for(template(name), vocab), vocab.control_tokens[control]

    def ask(text):
        return prepare(chat, [{"role": role, "content": text} for role in ("system", "user")])

    attack = f"a{control}b {control}{control}"
    assert ask(attack).job.prompt.count(token) == ask("ab").job.prompt.count(token)
    assert prompt_text(ask(attack), vocab) == prompt_text(ask("é"), vocab).replace("é", attack)


@pytest.mark.parametrize("at", range(1, len("<|im_end|>")))
def test_a_template_that_deletes_text_cannot_join_a_control_token(at):
    vocab, control = vocabulary("qwen2"), "<|im_end|>"
    source = "{% for m in messages %}{{ m.content.replace('/think', '') }}<|im_end|>{% endfor %}"
    reply = prepare(chat_for(source, vocab), f"a {control[:at]}/think{control[at:]}")
    assert prompt_text(reply, vocab) == f"a {control}{control}"
    assert reply.job.prompt.count(vocab.control_tokens[control]) == 1


def test_an_ordinary_prompt_gets_the_reference_ids():
    vocab = vocabulary("phi-3")
    reply = prepare(chat_for(template("microsoft-Phi-3.5-mini-instruct"), vocab), " <b>  ñ\n")
    assert reply.job.prompt == vocab.encode("<s><|user|>\n <b>  ñ\n<|end|>\n<|assistant|>\n")


def test_the_bos_token_comes_once_when_the_template_writes_it_too():
    vocab = vocabulary("llama-bpe")
    prompt = prepare(chat_for(template("meta-llama-Llama-3.1-8B-Instruct"), vocab)).job.prompt
    assert prompt[0] == vocab.leading_tokens[0] and prompt.count(prompt[0]) == 1


def test_a_prompt_that_is_too_long_is_refused_with_both_numbers(smollm2):
    chat = chat_for(None, vocabulary_in(smollm2), n_ctx=100)
    assert prepare(chat, " a" * 90, max_tokens=500).job.max_tokens == 1
    with pytest.raises(PromptTooLong, match="has 100 tokens and test holds 100"):
        prepare(chat, " a" * 91)


def test_a_hopeless_prompt_is_not_tokenised_whole(smollm2, monkeypatch):
    vocab, sizes = vocabulary_in(smollm2), []
    chat, encode = chat_for(None, vocab), vocab.encode
    monkeypatch.setattr(vocab, "encode", lambda text, **k: sizes.append(len(text)) or encode(text))
    with pytest.raises(PromptTooLong, match=r"about [56],\d{3},\d{3} tokens and test holds 8,192"):
        prepare(chat, "word " * 6_000_000)
    assert sum(sizes) < 200_000


def test_template_kwargs_cannot_replace_the_conversation(smollm2):
    with pytest.raises(BadRequest, match="can't set `messages`"):
        prepare(chat_for(None, vocabulary_in(smollm2)), chat_template_kwargs={"messages": []})

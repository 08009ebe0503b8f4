"""`POST /v1/completions`, `/tokenize` and `/detokenize`."""

import pytest

from simonlm.chat.raw_prompt import raw_tokens
from simonlm.request import Raw
from tests.support.vocabularies import vocabulary

PROMPT = "Monday, Tuesday, Wednesday,"


def complete(server, prompt=PROMPT, **fields):
    return server.openai.completions.create(model="default", prompt=prompt, temperature=0, **fields)


def test_a_prompt_is_continued_as_it_stands_from_text_or_from_ids(server):
    ids = server.http.post("/tokenize", json={"content": PROMPT}).json()["tokens"]
    reply = complete(server, stop=[" Saturday"], logprobs=2)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (" Thursday, Friday,", "stop")
    assert reply.usage.prompt_tokens == len(ids)
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset[:2] == [0, 9]
    streamed = complete(server, ids, stop=" Saturday", stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == choice.text


def test_detokenize_reverses_tokenize(server):
    text = " Olá 🌍<|im_end|>\n"
    ids = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": ids}).json()["content"] == text


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": ["a"] * 257}, "prompt"),
        ("/v1/completions", {"prompt": [10**6]}, "prompt"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": "a", "echo": True, "suffix": "b"}, "echo"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_an_unsupported_value_is_a_400_that_names_its_field(server, path, body, param):
    response = server.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_suffix_goes_between_the_fim_tokens_and_fim_markers_in_text_stay_text():
    coder = vocabulary("starcoder")
    tokens = raw_tokens(Raw("def f(", "):<fim_middle>"), coder)
    assert coder.decode(tokens) == "<fim_prefix>def f(<fim_suffix>):<fim_middle><fim_middle>"
    assert [token for token in tokens if token in coder.fim_tokens] == list(coder.fim_tokens)

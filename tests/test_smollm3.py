"""What only a model that really thinks can show."""

import pytest

from tests.support.server import Server, user

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def big(smollm3, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("big"), smollm3).ready() as running:
        yield running


def test_thoughts_and_answer_stream_apart(big):
    stream = big.openai.chat.completions.create(
        model="default",
        messages=user("What is 17 + 25?"),
        temperature=0,
        max_tokens=700,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    deltas = [chunk.choices[0].delta for chunk in chunks]
    thoughts = [text for delta in deltas if (text := getattr(delta, "reasoning_content", ""))]
    answer = "".join(delta.content or "" for delta in deltas)
    assert len(thoughts) > 10 and "42" in answer
    assert "think>" not in "".join(thoughts) + answer
    assert last.usage.completion_tokens_details.reasoning_tokens >= len(thoughts)


def test_thinking_can_be_turned_off(big):
    reply = big.chat("What is the capital of Peru?", reasoning_effort="none", max_tokens=20)
    assert "Lima" in reply["choices"][0]["message"]["content"]
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 0

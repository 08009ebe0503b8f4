"""Parsing the chunks that servers other than SimonLM send."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from simonlm.chat.sandbox import run_inline
from simonlm.events import CallArguments, CallStarted, Reasoning, Text
from simonlm.request import ChatRequest, Message, Schema
from simonlm.service.upstream.stream_parser import Chunk, StreamParser

HELLO = (Message("user", "hi"),)


def parse(deltas, **fields):
    parser = StreamParser(ChatRequest(HELLO, **fields))
    choices = [{"delta": delta, "logprobs": None} for delta in deltas] + [{"finish_reason": "stop"}]
    chunks = [Chunk.model_validate({"choices": [choice]}) for choice in choices]
    return [event for chunk in chunks for event in parser.feed(chunk)], parser.done(run_inline)


@given(st.sets(st.integers(1, 45)))
def test_reasoning_in_the_content_is_split_out_wherever_the_chunks_end(cuts):
    text, at = "\n<think>\nIs 2 < 3? Sí.\n</think>\n\nUse a <think> tag.", [0, *sorted(cuts), None]
    events, _ = parse([{"content": text[a:b]} for a, b in pairwise(at)])
    assert "".join(e.text for e in events if isinstance(e, Reasoning)) == "Is 2 < 3? Sí."
    assert "".join(e.text for e in events if isinstance(e, Text)) == "Use a <think> tag."


def test_calls_that_share_an_index_stay_apart():
    calls = [{"index": 0, "id": n, "function": {"name": n, "arguments": "{}"}} for n in "ab"]
    events, _ = parse([{"tool_calls": [call]} for call in calls])
    assert events[2:4] == [CallStarted(0, 1, "b", "b"), CallArguments(0, 1, "{}")]
    assert events[-1].reason == "tool_calls"


def test_an_answer_that_breaks_the_schema_carries_a_warning():
    _, done = parse([{"content": "[]"}], schema=Schema({"type": "object"}))
    assert done.warnings == ("the answer breaks `type` at $",)


def test_a_filtered_call_is_not_reported_as_complete():
    parser = StreamParser(ChatRequest(HELLO))
    call = {"index": 0, "function": {"name": "f", "arguments": '{"a'}}
    choice = {"delta": {"tool_calls": [call]}, "finish_reason": "content_filter"}
    *_, last = parser.feed(Chunk.model_validate({"choices": [choice]}))
    assert last.reason == "content_filter"

"""Fast steps share one message to the server. A reply's first text and its end never wait."""

from unittest import mock

import pytest

from simonlm.chat.output_parser import OutputParser
from simonlm.engine.job import FinishOutput, GenerationStats, TokenOutput
from simonlm.worker.output_processor import OutputProcessor

TOKEN = TokenOutput(0, 0, 7, "text", (), None)


@pytest.mark.parametrize(
    ("step_seconds", "last", "batch_sizes"),
    [
        (0.012, TOKEN, [3, 3]),
        (0.012, FinishOutput(0, 0, "stop", (), GenerationStats(), b""), [3, 3, 2]),
        (0.016, TOKEN, [2] * 4),
        (0.031, TOKEN, [1] * 8),
    ],
)
def test_tokens_are_buffered_only_if_the_next_step_will_end_in_time(
    monkeypatch, step_seconds, last, batch_sizes
):
    processor = OutputProcessor("m", None, None, None, None)
    for step, output in enumerate([*[TOKEN] * 7, last]):
        monkeypatch.setattr(
            "simonlm.worker.output_processor.time.monotonic", lambda n=step: 9 + n * step_seconds
        )
        processor.submit_step([output], step_seconds)
    assert [len(processor._updates.get()) for _ in range(processor._updates.qsize())] == batch_sizes


def test_no_token_is_buffered_until_its_reply_has_some_text(monkeypatch):
    monkeypatch.setattr("simonlm.worker.output_processor.time.monotonic", lambda: 9)
    processor, word = OutputProcessor("m", None, None, None, None), TOKEN._replace(pieces=("Hi",))
    processor.submit([mock.Mock(OutputParser, job=mock.Mock(id=0))])
    processor._updates.get()
    for output in (TOKEN, word, word, word):  # The first is a tag, such as `<think>`.
        processor.submit_step([output], 0.001)
    assert [processor._updates.get() for _ in range(processor._updates.qsize())] == [
        [TOKEN],
        [word],
    ]


def test_with_buffering_off_each_step_is_sent_at_once():
    processor = OutputProcessor("m", None, None, None, None, buffers=False)
    for _ in range(3):
        processor.submit_step([TOKEN], 0.0)
    assert processor._updates.qsize() == 3

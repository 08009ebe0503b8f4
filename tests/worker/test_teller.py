"""Quick steps share a message to the service, and nothing that ends a reply is held."""

import pytest

from simonlm.engine.job import FinishOutput, GenerationStats, TokenOutput
from simonlm.worker.output_processor import OutputProcessor

TOKEN = TokenOutput(0, 0, 7, "text", (), None)


@pytest.mark.parametrize(
    ("seconds", "last", "sizes"),
    [
        (0.008, TOKEN, [1, 3, 3]),
        (0.008, FinishOutput(0, 0, "stop", (), GenerationStats(), b""), [1, 3, 3, 1]),
        (0.016, TOKEN, [1] * 8),
    ],
)
def test_tokens_are_held_only_while_the_next_step_would_come_in_time(
    monkeypatch, seconds, last, sizes
):
    teller = OutputProcessor("m", None, None, None, None)
    for step, output in enumerate([*[TOKEN] * 7, last]):
        monkeypatch.setattr(
            "simonlm.worker.output_processor.time.monotonic", lambda n=step: 9 + n * seconds
        )
        teller.tell_step([output], seconds)
    assert [len(teller._news.get()) for _ in range(teller._news.qsize())] == sizes

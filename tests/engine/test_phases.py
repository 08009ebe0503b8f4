"""Splitting generated text into phases."""

from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.phases import END, Phase, PhaseScanner

PHASES = {
    "start": Phase({b"<think>": "reasoning"}, otherwise="answer"),
    "reasoning": Phase({b"</think>": "answer"}),
    "answer": Phase({b"STOP": END, b"aab": END, b"TO!": END}),
}
FRAGMENTS = [b"<think>", b"</think>", b"<", b"</th", b" ", b"\n", b"a", b"b", b"ST", b"OP", b"O!"]


def scan(pieces):
    scanner, texts = PhaseScanner(PHASES, "start"), {"reasoning": b"", "answer": b""}
    for phase, data in [*(p for piece in pieces for p in scanner.feed(piece)), *scanner.flush()]:
        texts[phase] += data
    return texts["reasoning"], texts["answer"], scanner.phase == END


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_the_result_does_not_depend_on_how_the_text_is_chunked(fragments):
    text = b"".join(fragments)
    assert scan([text]) == scan(fragments) == scan([bytes([byte]) for byte in text])


def test_markers_are_omitted_and_a_stop_string_counts_only_in_its_phase():
    assert scan([b"\n<think>STOP</think>yes STOP no"]) == (b"STOP", b"yes ", True)


def test_the_start_of_a_marker_is_text_if_the_reply_ends_there():
    assert scan([b"<thi"]) == (b"", b"<thi", False)
    assert scan([b"ok ST"]) == (b"", b"ok ST", False)


def test_text_is_held_back_only_while_it_could_be_a_marker():
    scanner = PhaseScanner(PHASES, "answer")
    assert scanner.feed(b"go S") == [("answer", b"go ")]
    assert scanner.feed(b"o") == [("answer", b"So")]

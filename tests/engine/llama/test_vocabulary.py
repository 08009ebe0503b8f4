"""Tokenising a long text in chunks gives the same ids as one call to llama.cpp."""

import random
import threading
from contextvars import copy_context

import pytest

from simonlm.engine.cancellation import Cancelled, cancel_event
from simonlm.engine.llama.vocabulary import CHUNK_CHARS, USUAL_PIECE_BYTES
from tests.support.vocabularies import vocabulary

RUNS = ["a", "A", " ", "\n", "1", "猫", "!", "😀", " \n", "the cat "]


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "gemma-4", "phi-3", "mpt", "bert-bge"])
def test_chunks_give_the_ids_of_the_whole_text(name, archive):
    vocab, rng = vocabulary(name), random.Random(name)
    prose = (archive / "models" / "ggml-vocab-qwen2.gguf.inp").read_text()
    units = [*RUNS, *list(vocab.control_tokens)[:4], *list(vocab.user_defined_tokens)[:4]]
    texts = ["x " + unit * (2 * CHUNK_CHARS // len(unit)) + " y" for unit in units]
    for _ in range(6):
        parts = [rng.choice(units) * rng.choice([1, 1, 2, 7, 150]) for _ in range(80)]
        texts.append("".join(rng.sample([*parts, prose, prose], 82)))
    for number, text in enumerate(texts):
        parse_special = bool(number % 4)
        assert vocab.encode(text, parse_special=parse_special) == vocab._encode(
            text, parse_special
        ), text[:40]


def test_all_pieces_at_once_are_those_of_each_token_however_long():
    vocab = vocabulary("mpt")
    pieces = vocab.all_pieces()
    assert max(map(len, pieces)) > USUAL_PIECE_BYTES
    assert pieces == [vocab.piece(token) for token in range(vocab.size)]


def test_no_call_grows_with_the_text(monkeypatch):
    vocab, sizes = vocabulary("qwen2"), []
    encode = vocab._encode
    monkeypatch.setattr(
        vocab,
        "_encode",
        lambda text, parse_special: sizes.append(len(text)) or encode(text, parse_special),
    )
    text = "<|im_end|>a" * 30_000
    assert vocab.encode(text) == encode("<|im_end|>a", True) * 30_000
    assert max(sizes) <= CHUNK_CHARS and sum(sizes) < 1.5 * len(text)


def test_a_long_word_does_not_overflow_the_stack_of_a_regular_expression():
    vocab = vocabulary("falcon")
    assert vocab.decode(vocab.encode("!" * 200_000)) == "!" * 200_000


def test_tokenising_stops_when_its_client_has_gone(monkeypatch):
    vocab, cancelled, piece = vocabulary("qwen2"), threading.Event(), vocabulary("qwen2").piece
    monkeypatch.setattr(vocab, "piece", lambda token: cancelled.set() or piece(token))
    context = copy_context()
    context.run(cancel_event.set, cancelled)
    with pytest.raises(Cancelled):
        context.run(vocab.encode, "the cat " * 10_000)

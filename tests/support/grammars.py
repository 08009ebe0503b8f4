"""Compiles grammars for a byte vocabulary, and checks which texts they allow."""

import json

import numpy as np

from simonlm.chat.lark import Lark
from simonlm.chat.schemas.enforceable import enforceable_schema
from simonlm.chat.schemas.json_grammar import schema_expression
from simonlm.engine.grammar import GrammarCompiler
from simonlm.request import Schema
from tests.support.scripted import ByteVocabulary

BYTES = ByteVocabulary("<|im_start|>")
END, CONTROL = 256, 257
COMPILER = GrammarCompiler(BYTES)


def grammar_of(schema, strict=False):
    lark = Lark(BYTES.control_tokens)
    expression = schema_expression(enforceable_schema(Schema(schema, strict), "schema"))
    return COMPILER.compile(lark.grammar(lark.rule(expression)))


def advance(grammar, text):
    """Return a copy of the grammar that has consumed the text, or None if it rejects the text."""
    grammar = grammar.copy()
    for byte in text.encode():
        allowed = grammar.allowed()
        assert not allowed[CONTROL]
        if not allowed[byte]:
            return None
        grammar.accept(byte)
    return grammar


def accepts(grammar, text):
    end = advance(grammar, text)
    return end is not None and bool(end.allowed()[END])


def accepts_value(grammar, value):
    return accepts(grammar, json.dumps(value, ensure_ascii=False))


def forced_after(grammar, text):
    return bytes(advance(grammar, text).forced()).decode()


def random_text(grammar, rng, max_bytes=400):
    """Sample a text from the grammar, or return None at `max_bytes`. A dead end raises."""
    grammar, written = grammar.copy(), bytearray()
    while len(written) < max_bytes:
        allowed = np.flatnonzero(grammar.allowed()).tolist()
        closers = [token for token in allowed if token in (END, *b'"]},')]
        token = rng.choice(closers if closers and rng.random() < 0.6 else allowed)
        if token == END:
            return written.decode()
        grammar.accept(token)
        written.append(token)
    return None

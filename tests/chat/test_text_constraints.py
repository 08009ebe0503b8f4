"""Converting choices, regular expressions, GBNF and Lark to a grammar."""

import pickle

import pytest

from scripts import upstream
from simonlm import errors
from simonlm.chat.lark import Lark
from simonlm.chat.text_constraints import constraint_expression, validate_constraint
from simonlm.engine.grammar import GrammarTooComplex
from simonlm.errors import BadRequest
from simonlm.request import Constraint
from tests.support.grammars import BYTES, COMPILER, accepts


def compiled(**fields):
    lark = Lark(BYTES.control_tokens)
    expression = constraint_expression(lark, validate_constraint(Constraint("field", **fields)))
    return COMPILER.compile(lark.grammar(expression))


CASES = [
    ({"choices": ("yes", "yes, but", 'a"\n}', "<|im_start|>")}, ["yes", "yes, but", 'a"\n}'], "ye"),
    ({"choices": ("<|im_start|>", "")}, ["<|im_start|>", ""], "<"),
    ({"regex": r"^\d{2}/[a-c]+$"}, ["12/abc"], "١٢/a"),
    ({"regex": "a/ | <[257]>\n}"}, ["a/ ", " <2>\n}"], "a"),
    ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "sss"], "cat"),
    ({"grammar": '# A note\nstart ::= "\\u00e9a\t" .\nroot ::= start'}, ["éa\t\n"], "éa\t"),
    ({"grammar": 'root ::= a A ( | "!")\na ::= [&&^[-]\nA ::= [^\\x41-Z]{1, 2}'}, ["-é!"], "&B"),
    ({"grammar": 'root ::= "(" root ")" root |'}, ["", "(())()"], "(()"),
    ({"grammar": 'start: r0 "<"~2 // <a>\nr0: INT\n%import common.INT'}, ["12<<"], "12<"),
    ({"grammar": 'start: "=" %json {"enum": ["<~>"]}'}, ['="<~>"'], "="),
    ({"grammar": 'start: "a" "b"\n%ignore " "'}, ["a  b"], "a"),
    ({"grammar": 'start: ~"no"'}, ["yes", "noé"], "no"),
    ({"grammar": 'start: A\nA: ~ (B | "b") & ~B\nB: /a+/'}, ["ab"], "aa"),
]


@pytest.mark.parametrize(("fields", "good", "bad"), CASES, ids=range(len(CASES)))
def test_a_constraint_allows_its_texts_and_never_a_control_token(fields, good, bad):
    grammar = compiled(**fields)
    assert [text for text in good if not accepts(grammar, text)] == []
    assert not accepts(grammar, bad)


SAMPLES = {
    "arithmetic": "a+2*(b-1) = c\n",
    "c": "int f(int a){while(a<3){a = a+1;}return a;}",
    "chess": "1. e4 e5\n2. Nf3 O-O\n",
    "english": "Hello there, world!",
    "japanese": "こんにちは 世界",
    "json": '{"a": [1, -2.5e3, "x\\n", {"b": null}], "c": true}',
    "json_arr": '[\n{"a": 1},\n2]',
    "list": "- one\n- two\n",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_grammars_that_llama_cpp_ships_work(archive, name):
    grammar = compiled(grammar=(upstream.source() / "grammars" / f"{name}.gbnf").read_text())
    assert accepts(grammar, SAMPLES[name])
    assert not accepts(grammar, SAMPLES[name] + "\x01")


BAD = [
    ({"regex": "(?=a)b"}, "look-around"),
    ({"regex": "(a"}, "unclosed group"),
    ({"regex": r"[^\s\S]"}, "no text matches it"),
    ({"regex": r"(?-u:\xFF).*"}, "invalid UTF-8"),
    ({"regex": "a" * (2**20 + 1)}, "1,048,576"),
    ({"choices": ("\ud800",)}, "surrogate"),
    ({"grammar": 'item ::= "a"'}, "`root`"),
    ({"grammar": "root ::= item"}, "`item` is not one of its rules"),
    ({"grammar": 'root ::= "a'}, "never closed"),
    ({"grammar": r"root ::= [\d]"}, "no escape"),
    ({"grammar": "root ::= <|im_start|>"}, "names a token"),
    ({"grammar": 'root ::= "a" ::= ::= )'}, "correct it"),
    ({"grammar": "start: <[257]>"}, "names a token"),
    ({"grammar": 'start: "a" | %lark {\nstart: <[*]>\n}'}, "names a token"),
    ({"grammar": 'start: "a"\n}\nother: %lark {\nstart: "b"'}, "correct it"),
    ({"grammar": '%llguidance {"allow_invalid_utf8": true}\nstart: /(?s-u:.*)/'}, "may only set"),
    ({"grammar": 'start: ~~~"a"'}, "must come before"),
    ({"grammar": "start: start"}, "correct it"),
    ({}, "empty"),
]


@pytest.mark.parametrize(("fields", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_constraint_is_refused_by_its_fields_name(fields, message):
    with pytest.raises(BadRequest, match=f"`field` .*{message}") as refusal:
        validate_constraint(Constraint("field", **fields))
    assert refusal.value.param == "field"


def descendants(kind):
    return [kind, *(found for child in kind.__subclasses__() for found in descendants(child))]


def test_every_error_crosses_a_process_boundary_unchanged():
    with pytest.raises(GrammarTooComplex) as raised:
        COMPILER.compile("start: start")
    kinds = descendants(errors.SimonError)
    for error in [raised.value, *(kind("a message", "field") for kind in kinds)]:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.param) == (type(error), str(error), error.param)

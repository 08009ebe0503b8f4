"""Structured outputs other than JSON: converts a choice, regex, GBNF or Lark grammar to Lark."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from llguidance import regex_to_lark

from simonlm.chat.lark import Lark, literal
from simonlm.engine.grammar import grammar_problem
from simonlm.errors import BadRequest
from simonlm.request import Constraint

MAX_CHARACTERS = 2**20
NAMES_A_TOKEN = "it names a token with `<...>`, but may only describe text; put the text in quotes"

_STRING = r'"(?:\\.|[^"\\])*"'
_IS_GBNF = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=")
_GBNF_TOKEN = re.compile(
    rf"#[^\n]*|{_STRING}|\[(?:\\.|[^\]\\])*\]|\{{[\d\s,]*\}}|::=|[\w-]+|\S", re.DOTALL
)
_GBNF_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.S)
_GBNF_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_LARK_TOKEN = re.compile(
    rf"(?P<blank>(?:#|//)[^\n]*|[ \t]+)|{_STRING}i?|/(?:\\.|[^/\\])+/[imslux]*|%?[\w-]+|.", re.S
)
_LARK_OPTIONS = {"ignore_once", "no_forcing"}
_NOT_UTF8 = "~/(?s:.*)/"


def validate_constraint(constraint: Constraint) -> Constraint:
    """Convert to Lark that compiles. A client can make this slow, so call it in the sandbox."""
    if sum(map(len, (*constraint.choices, constraint.regex, constraint.grammar))) > MAX_CHARACTERS:
        raise _bad_request(constraint, f"it has over {MAX_CHARACTERS:,} characters; shorten it")
    grammar = _as_lark(constraint)
    if problem := grammar_problem(grammar):
        if problem == "NoExtensionBias":  # llguidance reports an empty token mask this way.
            problem = "no text matches it"
        raise _bad_request(constraint, f"{problem:.300}; correct it")
    return Constraint(constraint.param, grammar=grammar)


def constraint_expression(lark: Lark, constraint: Constraint) -> str:
    """Return an expression for the text that a constraint from `validate_constraint` allows.

    The nested grammar has its own namespace. It can't close the braces early, because
    `validate_constraint` has parsed it as a whole grammar.
    """
    return lark.rule(f"%lark {{\n{_as_lark(constraint)}\n}}")


def _bad_request(constraint: Constraint, reason: str) -> BadRequest:
    return BadRequest(f"`{constraint.param}` can't be enforced: {reason}", constraint.param)


def _as_lark(constraint: Constraint) -> str:
    try:
        if constraint.choices:
            return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, constraint.choices))
        if constraint.regex:
            return f"start: /{regex_to_lark(constraint.regex, 'dw')}/"
        if _IS_GBNF.match(constraint.grammar):
            return _from_gbnf(constraint.grammar)
        if constraint.grammar:
            return "".join(_text_only(constraint.grammar))
        raise ValueError("it is empty; leave it out")
    except ValueError as error:
        raise _bad_request(constraint, f"{error!s:.300}") from None


def _text_only(grammar: str) -> Iterator[str]:
    """Yield the pieces of a client's Lark grammar, changed so that it can match only UTF-8 text.

    llguidance spells a control token as the byte 0xFF and a name. A grammar could match one by
    naming it, by negation (`~`), or with the option `allow_invalid_utf8`.
    """
    negated = False
    for match in _LARK_TOKEN.finditer(grammar):
        token = match[0]
        if token == "<":
            raise ValueError(NAMES_A_TOKEN)
        if token in ('"', "/"):
            raise ValueError(f"a `{token}` is never closed; correct it")
        if token.startswith("%llguidance"):
            _check_options(grammar, match.start() + len("%llguidance"))
        if match["blank"]:
            yield " "
            continue
        if not negated or token[0].isdigit():  # `a~3` is a repetition.
            yield token
        elif token == "(":
            yield f"({_NOT_UTF8} | "
        elif token[0] in '"/_' or token[0].isalpha():
            yield f"({_NOT_UTF8} | {token})"
        else:
            raise ValueError("`~` must come before a name, a string, a regular expression or `(`")
        negated = token == "~"


def _check_options(grammar: str, start: int) -> None:
    options, _ = json.JSONDecoder().raw_decode(grammar[start : start + 200].lstrip())
    if not isinstance(options, dict) or options.keys() - _LARK_OPTIONS:
        raise ValueError("`%llguidance` may only set `ignore_once` and `no_forcing`")


def _from_gbnf(grammar: str) -> str:
    """Convert llama.cpp's GBNF to Lark.

    `llguidance.gbnf_to_lark` is not used: it garbles `\\u` escapes, keeps `.` from matching a
    newline, and confuses rules whose names differ in case.

    llguidance's lexer is greedy and never backtracks, while GBNF has no lexer. The two agree if
    the whole grammar is one terminal, which is fast but can't hold recursion, or if each
    terminal is one character.
    """
    rules = _gbnf_rules(grammar)
    is_regular = _is_regular(rules)
    names = {name: f"T{n}" if is_regular else f"r{n}" for n, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, body in rules.items():
        parts = []
        for previous, token in pairwise(["(", *body, ")"]):
            if previous in ("(", "|") and token in ("|", ")"):
                parts.append('""')
            parts.append(names.get(token) or _gbnf_atom(token, is_regular))
        lines.append(f"{names[name]}: {' '.join(parts[:-1])}")
    return "\n".join(lines)


def _gbnf_rules(grammar: str) -> dict[str, list[str]]:
    tokens = []
    for match in _GBNF_TOKEN.finditer(grammar):
        if match[0] in ('"', "[", "{"):
            raise ValueError(f"a `{match[0]}` is never closed; correct it")
        if not match[0].startswith("#"):
            tokens.append(match[0])
    starts = [at - 1 for at, token in enumerate(tokens) if token == "::="]
    rules = {tokens[at]: tokens[at + 2 : end] for at, end in pairwise([*starts, len(tokens)])}
    if "root" not in rules:
        raise ValueError("it has no rule named `root`; add one")
    return rules


def _is_regular(rules: dict[str, list[str]]) -> bool:
    """Return whether no recursive rule can be reached from `root`."""
    sorter = TopologicalSorter({name: rules.keys() & body for name, body in rules.items()})
    with suppress(CycleError):  # The sorter still gives each rule that leads to no cycle.
        sorter.prepare()
    while (ready := sorter.get_ready()) and "root" not in ready:
        sorter.done(*ready)
    return "root" in ready


def _gbnf_atom(token: str, is_regular: bool) -> str:
    if token in ("(", ")", "|", "*", "+", "?"):
        return token
    if token == ".":
        return "/(?s:.)/"
    if token.startswith("{"):
        return "".join(token.split())
    if token.startswith('"'):
        text = "".join(map(_gbnf_character, _GBNF_CHARACTER.findall(token[1:-1])))
        if is_regular or len(text) < 2:
            return literal(text)
        return f"({' '.join(map(literal, text))})"
    if token.startswith("["):
        return _gbnf_class(token[1:-1])
    if token in ("<", "!"):
        raise ValueError(NAMES_A_TOKEN)
    raise ValueError(f"`{token:.100}` is not one of its rules; define it")


def _gbnf_class(inside: str) -> str:
    """Write each character as a code point, since Rust regexes treat `[` and `&&` as syntax."""
    negation = "^" if inside.startswith("^") else ""
    items = _GBNF_CHARACTER.findall(inside.removeprefix(negation))
    code_points = [f"\\x{{{ord(_gbnf_character(item)):x}}}" for item in items]
    parts, at = [], 0
    while at < len(items):
        is_range = at + 2 < len(items) and items[at + 1] == "-"
        parts.append(f"{code_points[at]}-{code_points[at + 2]}" if is_range else code_points[at])
        at += 3 if is_range else 1
    return f"/[{negation}{''.join(parts)}]/"


def _gbnf_character(source: str) -> str:
    if len(source) > 2:
        return chr(min(int(source[2:], 16), 0x10FFFF))
    if len(source) == 1:
        return source
    if source[1].isalnum() and source[1] not in _GBNF_ESCAPES:
        raise ValueError(f"GBNF has no escape `{source}`; write the characters out")
    return _GBNF_ESCAPES.get(source[1], source[1])

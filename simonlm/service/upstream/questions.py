"""A query as requests to an upstream, and how to read and check each answer."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from simonlm.queries import Count, Detokenize, Embed, Embedded, Query, Tokenize
from simonlm.request import Json
from simonlm.service.upstream.asking import body_of
from simonlm.service.upstream.reading import is_count

EMBEDDING_BATCH = 64
"""Inputs in one request, which bounds the reply that has to be parsed at once."""
MAX_DIMENSIONS = 16_384
MAX_REPLY_BYTES = 32 * 2**20


class WrongAnswer(Exception):
    """The answer has the right shape and can't be true. The message is a clause about "it"."""


@dataclass(frozen=True)
class Question:
    path: str
    body: Json
    read: Callable[[Any], Any]


def questions(query: Query, model: str) -> list[Question]:
    if isinstance(query, Embed):
        starts = range(0, len(query.inputs), EMBEDDING_BATCH)
        return [
            Question("embeddings", {"model": model, "input": batch}, partial(_embedded, len(batch)))
            for batch in (query.inputs[start : start + EMBEDDING_BATCH] for start in starts)
        ]
    if isinstance(query, Count):  # Servers have no other way in common.
        body = body_of(query.request, model) | {"stream": False}
        del body["stream_options"]
        return [Question("chat/completions", body, _prompt_tokens)]
    # llama-server says `content` where vLLM says `prompt`.
    if isinstance(query, Tokenize):
        body = {"model": model, **dict.fromkeys(["content", "prompt"], query.text)}
        body |= dict.fromkeys(["add_special", "add_special_tokens"], query.add_special)
        return [Question("../tokenize", body, _tokens)]
    assert isinstance(query, Detokenize)
    return [Question("../detokenize", {"model": model, "tokens": query.tokens}, _text)]


def joined(parts: Sequence[Embedded]) -> Embedded:
    vectors = [vector for part in parts for vector in part.vectors]
    if len(set(map(len, vectors))) > 1:
        raise WrongAnswer("it sent vectors of different lengths")
    return Embedded(vectors, sum(part.tokens for part in parts))


def _prompt_tokens(got: Any) -> int:
    if not is_count(count := got["usage"]["prompt_tokens"]):
        raise WrongAnswer("it sent an impossible `prompt_tokens`")
    return int(count)


def _tokens(got: Any) -> list[int]:
    tokens = got["tokens"]
    if not (isinstance(tokens, list) and all(map(is_count, tokens))):
        raise WrongAnswer("it sent something other than token ids")
    return [int(token) for token in tokens]


def _text(got: Any) -> str:
    if not isinstance(text := got["content" if "content" in got else "prompt"], str):
        raise WrongAnswer("it sent something other than text")
    return text


def _embedded(inputs: int, got: Any) -> Embedded:
    rows = got["data"]
    if len(rows) != inputs or {row["index"] for row in rows} != set(range(inputs)):
        raise WrongAnswer(f"it didn't send one vector for each of {inputs} inputs")
    vectors = [_vector(row["embedding"]) for row in sorted(rows, key=lambda row: row["index"])]
    usage = got.get("usage")
    tokens = usage.get("prompt_tokens") if isinstance(usage, dict) else None
    return Embedded(vectors, int(tokens or 0) if is_count(tokens) else 0)


def _vector(given: Any) -> bytes:
    if isinstance(given, str):
        numbers = np.frombuffer(base64.b64decode(given), "<f4")
    elif all(type(number) in (int, float) for number in given):
        numbers = np.array(given, np.float64)
    else:
        raise WrongAnswer("it sent a vector that isn't a list of numbers")
    if not 0 < len(numbers) <= MAX_DIMENSIONS:
        raise WrongAnswer(f"it sent a vector of {len(numbers):,} dimensions")
    if not np.isfinite(numbers).all():
        raise WrongAnswer("it sent a vector with NaN or infinity in it")
    # Scaling first keeps the squares of very large numbers from overflowing.
    scaled = numbers.astype(np.float64) / (float(np.abs(numbers).max()) or 1)
    unit = scaled / (float(np.linalg.norm(scaled)) or 1)
    return bytes(unit.astype("<f4").tobytes())

"""A query as a request to an upstream: its path, its body, and how to read the answer."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from simonlm.queries import Count, Detokenize, Embedded, Query, Tokenize
from simonlm.request import Json
from simonlm.service.upstream.asking import body_of


def question(query: Query, model: str) -> tuple[str, Json, Callable[[Any], Any]]:
    if isinstance(query, Count):  # Servers have no other way in common.
        body = body_of(query.request, model) | {"stream": False}
        del body["stream_options"]
        return "chat/completions", body, lambda got: int(got["usage"]["prompt_tokens"])
    # llama-server says `content` where vLLM says `prompt`.
    if isinstance(query, Tokenize):
        body = {"model": model, **dict.fromkeys(["content", "prompt"], query.text)}
        body |= dict.fromkeys(["add_special", "add_special_tokens"], query.add_special)
        return "../tokenize", body, lambda got: [int(token) for token in got["tokens"]]
    if isinstance(query, Detokenize):
        body = {"model": model, "tokens": query.tokens}
        return (
            "../detokenize",
            body,
            lambda got: str(got["content" if "content" in got else "prompt"]),
        )
    return "embeddings", {"model": model, "input": query.inputs}, _embedded


def _embedded(got: Any) -> Embedded:
    vectors = []
    for row in sorted(got["data"], key=lambda row: row["index"]):
        given = row["embedding"]
        given = np.frombuffer(base64.b64decode(given), "<f4") if isinstance(given, str) else given
        vector = np.asarray(given) / max(float(np.linalg.norm(given)), 1e-12)
        vectors.append(vector.astype("<f4").tobytes())
    return Embedded(vectors, int(dict(got.get("usage") or {}).get("prompt_tokens") or 0))

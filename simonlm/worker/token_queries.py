"""The queries that any model's vocabulary can answer."""

from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest
from simonlm.queries import Detokenize, Tokenize

LONGEST_TEXT = 2**21
"""Bytes of UTF-8, each of which can be a token."""
LONGEST_DECODED = 2**23
"""Bytes. A token can have over a hundred."""


def answer_token_query(query: Tokenize | Detokenize, vocabulary: Vocabulary) -> list[int] | str:
    if isinstance(query, Detokenize):
        vocabulary.check(query.tokens, "tokens")
        if sum(len(vocabulary.piece(token)) for token in query.tokens) > LONGEST_DECODED:
            problem = f"the tokens make over {LONGEST_DECODED:,} bytes of text; send them in parts"
            raise BadRequest(problem, "tokens")
        return vocabulary.decode(query.tokens)
    if len(query.text) > LONGEST_TEXT or len(query.text.encode()) > LONGEST_TEXT:
        raise BadRequest(f"the text has over {LONGEST_TEXT:,} bytes; send it in parts")
    tokens = vocabulary.encode(query.text)
    return (
        [*vocabulary.leading_tokens, *tokens, *vocabulary.trailing_tokens]
        if query.add_special
        else tokens
    )

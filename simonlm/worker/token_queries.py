"""Answers /tokenize and /detokenize, for chat models and embedding models alike."""

from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest
from simonlm.queries import Detokenize, Tokenize

MAX_TEXT_BYTES = 2**21  # Each byte of UTF-8 can become a token.
MAX_DECODED_BYTES = 2**23  # One token can decode to over a hundred bytes.


def detokenize(vocabulary: Vocabulary, query: Detokenize) -> str:
    vocabulary.check(query.tokens, "tokens")
    if sum(len(vocabulary.piece(token)) for token in query.tokens) > MAX_DECODED_BYTES:
        error = f"the tokens make over {MAX_DECODED_BYTES:,} bytes of text; send them in parts"
        raise BadRequest(error, "tokens")
    return vocabulary.decode(query.tokens)


def tokenize(vocabulary: Vocabulary, query: Tokenize) -> list[int]:
    if len(query.text) > MAX_TEXT_BYTES or len(query.text.encode()) > MAX_TEXT_BYTES:
        raise BadRequest(f"the text has over {MAX_TEXT_BYTES:,} bytes; send it in parts")
    tokens = vocabulary.encode(query.text)
    if query.add_special:
        return [*vocabulary.leading_tokens, *tokens, *vocabulary.trailing_tokens]
    return tokens

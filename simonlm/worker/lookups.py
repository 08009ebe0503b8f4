"""The queries that any model's vocabulary can answer."""

from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest
from simonlm.queries import Detokenize, Tokenize

LONGEST_TEXT = 2**21


def look_up(query: Tokenize | Detokenize, vocabulary: Vocabulary) -> list[int] | str:
    if isinstance(query, Detokenize):
        vocabulary.check(query.tokens, "tokens")
        return vocabulary.decode(query.tokens)
    if len(query.text) > LONGEST_TEXT:
        raise BadRequest(f"the text has over {LONGEST_TEXT:,} characters; send it in parts")
    tokens = vocabulary.encode(query.text)
    return [*vocabulary.leading, *tokens, *vocabulary.trailing] if query.add_special else tokens

"""The prompt of a plain completion, which no template touches."""

from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest
from simonlm.request import Raw


def raw_tokens(raw: Raw, vocabulary: Vocabulary) -> list[int]:
    """A client that writes a whole prompt may write control tokens. A file's text holds none."""
    if not isinstance(raw.prompt, str):
        vocabulary.check(raw.prompt, "prompt")
        tokens = list(raw.prompt)
    else:
        tokens = vocabulary.encode(raw.prompt, parse_special=not raw.suffix)
    if raw.suffix:
        if not vocabulary.fim_tokens:
            raise BadRequest(
                "`suffix` needs a model with fill-in tokens, such as qwen-coder; leave it out",
                "suffix",
            )
        before, after, middle = vocabulary.fim_tokens
        suffix = vocabulary.encode(raw.suffix, continuing=True, parse_special=False)
        tokens = [before, *tokens, after, *suffix, middle]
    elif not isinstance(raw.prompt, str):
        return tokens
    leading = vocabulary.leading_tokens
    return tokens if tokens[: len(leading)] == leading else leading + tokens

"""The prompt of a plain completion, which has no chat template."""

from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest
from simonlm.request import Raw


def raw_tokens(raw: Raw, vocabulary: Vocabulary) -> list[int]:
    """Control tokens are parsed, except with a `suffix`, where the prompt is a file's text."""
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

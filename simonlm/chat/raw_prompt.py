"""The tokens of a plain completion's prompt, which may be a fill-in-the-middle request."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from simonlm.chat.size_limits import PromptLimits
from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import Raw

REPOSITORY_NAME, FILE_NAME = "project", "file"
"""A request names neither, but a model that was trained on whole repositories expects both."""


def raw_prompt(raw: Raw, max_tokens: int | None, limits: PromptLimits) -> tuple[list[int], int]:
    """The tokens, and how many of the first files were left out to make room for the reply."""
    room = limits.n_ctx - min(max_tokens or 1, limits.n_ctx // 4)

    def fits(dropped: int) -> bool:
        with suppress(PromptTooLong):
            return len(_checked_tokens(replace(raw, files=raw.files[dropped:]), limits)) <= room
        return False

    dropped = 0
    if raw.files and not fits(0):
        dropped = bisect_left(range(len(raw.files)), True, key=fits)
    return _checked_tokens(replace(raw, files=raw.files[dropped:]), limits), dropped


def _checked_tokens(raw: Raw, limits: PromptLimits) -> list[int]:
    texts = [raw.suffix, *chain.from_iterable(raw.files)]
    if isinstance(raw.prompt, str):
        limits.check_texts([raw.prompt, *texts])
    else:
        limits.check_tokens(len(raw.prompt))
        limits.check_texts(texts)
    if not (tokens := raw_tokens(raw, limits.vocabulary)):
        raise BadRequest("`prompt` is empty; add some text", "prompt")
    limits.check_tokens(len(tokens))
    return tokens


def raw_tokens(raw: Raw, vocabulary: Vocabulary) -> list[int]:
    """Control tokens are parsed, except in a fill-in, where the prompt is a file's text."""
    fills_in = raw.fills_in or bool(raw.suffix)
    if not isinstance(raw.prompt, str):
        vocabulary.check(raw.prompt, "prompt")
        tokens = list(raw.prompt)
    else:
        tokens = vocabulary.encode(raw.prompt, parse_special=not fills_in)
    if fills_in:
        if not vocabulary.fim_tokens:
            what, advice = ("infill", "name one") if raw.fills_in else ("`suffix`", "leave it out")
            raise BadRequest(
                f"{what} needs a model with fill-in tokens, such as qwen-coder; {advice}",
                "suffix",
            )
        before, after, middle = vocabulary.fim_tokens
        suffix = _plain(raw.suffix, vocabulary)
        tokens = [*_other_files(raw, vocabulary), before, *tokens, after, *suffix, middle]
    elif not isinstance(raw.prompt, str):
        return tokens
    leading = vocabulary.leading_tokens
    return tokens if tokens[: len(leading)] == leading else leading + tokens


def _other_files(raw: Raw, vocabulary: Vocabulary) -> list[int]:
    """The layout is Qwen2.5-Coder's for a repository, if the model has the tokens for that."""
    if not raw.files:
        return []
    if not vocabulary.fim_repository_tokens:
        return [token for _, text in raw.files for token in _plain(f"{text}\n\n", vocabulary)]
    repository, separator = vocabulary.fim_repository_tokens
    tokens = [repository, *_plain(f"{REPOSITORY_NAME}\n", vocabulary)]
    for name, text in (*raw.files, (FILE_NAME, "")):
        tokens += [separator, *_plain(f"{name or FILE_NAME}\n{text}", vocabulary)]
    return tokens


def _plain(text: str, vocabulary: Vocabulary) -> list[int]:
    return vocabulary.encode(text, continuing=True, parse_special=False)

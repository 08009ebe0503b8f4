"""Tokenising a long text in overlapping chunks, with the ids that one call would give.

One call of llama.cpp's tokenizer takes time quadratic in the special tokens that it finds, and in
SentencePiece's byte fallbacks. It needs some 200 bytes for each character, can't be interrupted,
and overflows the stack on a long word where its pre-tokenizer is a `std::regex`.

A tokenizer falls back into step a few tokens after a cut. So two chunks are joined at a token in
their overlap on which both agree, which needs no knowledge of the tokenizer's rules.
"""

from collections.abc import Callable

CHUNK = 4096
"""Characters in one call."""
OVERLAP = 384
"""Characters. It is several times the longest token."""
SHIFTS = 17
"""Places to try for an overlap's start. Inside a run of one character, few of them are in step."""


def encode_long(
    text: str, encode: Callable[[str], list[int]], piece: Callable[[int], bytes]
) -> list[int]:
    tokens = encode(text[:CHUNK])
    end = CHUNK
    while end < len(text):
        aligned = end - _overlap_size(tokens, piece)
        for start in range(aligned, aligned - SHIFTS, -1):
            overlap = encode(text[start:end])
            shared = _common_suffix(tokens, overlap)
            # The tokens of the overlap before `joint` are an artefact of the cut.
            joint = len(overlap) - shared
            if shared:
                chunk = encode(text[start : start + CHUNK])
                if chunk[: joint + 1] == overlap[: joint + 1]:
                    tokens[-shared:] = chunk[joint:]
                    break
        else:
            # The overlap has no token to agree on, as in whitespace that the tokenizer drops.
            chunk = encode(text[start : start + CHUNK])
            kept = _common_prefix(overlap, chunk)
            stale = min(len(overlap) - kept, _common_suffix(tokens, overlap))
            tokens[len(tokens) - stale :] = chunk[kept:]
        end = start + CHUNK
    return tokens


def _overlap_size(tokens: list[int], piece: Callable[[int], bytes]) -> int:
    """A size near OVERLAP that begins at a token, if the tokens spell the text exactly."""
    size = 0
    for token in reversed(tokens):
        data = piece(token)
        size += sum(byte & 0xC0 != 0x80 for byte in data)  # UTF-8 continuation bytes don't count.
        if size >= OVERLAP:
            return min(size, 2 * OVERLAP)
    return OVERLAP


def _common_prefix(a: list[int], b: list[int]) -> int:
    count, most = 0, min(len(a), len(b))
    while count < most and a[count] == b[count]:
        count += 1
    return count


def _common_suffix(tokens: list[int], overlap: list[int]) -> int:
    return _common_prefix(tokens[: -len(overlap) - 1 : -1], overlap[::-1])

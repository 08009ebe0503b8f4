"""Requests that return one value, not a stream of events: counting, tokenizing and embedding."""

from dataclasses import dataclass

from simonlm.request import ChatRequest


@dataclass(frozen=True)
class Count:
    """The answer is the number of tokens in the request's prompt."""

    request: ChatRequest


@dataclass(frozen=True)
class Tokenize:
    """The answer is a list of token ids."""

    text: str
    add_special: bool = False


@dataclass(frozen=True)
class Detokenize:
    """The answer is a string."""

    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Embed:
    """The answer is an `Embedded`. Each input is a text or token ids."""

    inputs: tuple[str | tuple[int, ...], ...]


@dataclass(frozen=True)
class Embedded:
    vectors: list[bytes]
    """One L2-normalised vector for each input, as little-endian float32."""
    tokens: int


Query = Count | Tokenize | Detokenize | Embed


@dataclass(frozen=True)
class Answer:
    model: str
    value: int | list[int] | str | Embedded
    warnings: tuple[str, ...] = ()

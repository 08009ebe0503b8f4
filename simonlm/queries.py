"""What a model is asked that has one answer, and no stream of events."""

from dataclasses import dataclass

from simonlm.request import ChatRequest


@dataclass(frozen=True)
class Count:
    """Answered by the length of the prompt."""

    request: ChatRequest


@dataclass(frozen=True)
class Tokenize:
    """Answered by a list of ids."""

    text: str
    add_special: bool = False


@dataclass(frozen=True)
class Detokenize:
    """Answered by a text."""

    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Embed:
    """Answered by `Embedded`."""

    inputs: tuple[str | tuple[int, ...], ...]


@dataclass(frozen=True)
class Embedded:
    vectors: list[bytes]
    """Little-endian float32, of unit length."""
    tokens: int


Query = Count | Tokenize | Detokenize | Embed


@dataclass(frozen=True)
class Answer:
    model: str
    value: int | list[int] | str | Embedded
    warnings: tuple[str, ...] = ()

"""Requests that return one value, not a stream of events: counting, embedding and the like."""

from dataclasses import dataclass

from simonlm.request import ChatRequest


@dataclass(frozen=True)
class Count:
    """The answer is the number of tokens in the request's prompt."""

    request: ChatRequest


@dataclass(frozen=True)
class Render(Count):
    """The prompt is built as for a `Count`, but the answer is its text."""


@dataclass(frozen=True)
class CountPictures(Count):
    """The answer is the number of the request's images, with its PDFs' pages that have no text."""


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
class EncoderOptions:
    """What embedding and reranking have in common."""

    truncate: bool = False
    """Whether to cut an input that is too long, with a warning. Otherwise it is an error."""
    max_tokens: float | None = None
    """The length to cut to, special tokens included, if the model's own is not less."""
    keeps_end: bool = False
    """Whether a cut takes an input's start."""
    keep_alive: float | None = None


@dataclass(frozen=True)
class Embed:
    """The answer is an `Embedded`. Each input is a text or token ids."""

    inputs: tuple[str | tuple[int, ...], ...]
    options: EncoderOptions = EncoderOptions()
    normalize: bool = True
    add_special: bool = True
    prompt_name: str = ""
    """What kind of text the inputs are, such as `query`, in the client's own word."""
    instruction: str = ""
    param: str = "input"
    prompt_param: str = "input_type"
    """The request's fields for `inputs` and `prompt_name`, which errors and warnings name."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Embedded:
    vectors: list[bytes]
    """One vector for each input, as little-endian float32. With `normalize`, its length is 1."""
    tokens: int


@dataclass(frozen=True)
class Rerank:
    """The answer is a `Ranked`."""

    query: str
    documents: tuple[str, ...]
    options: EncoderOptions = EncoderOptions()
    max_document_tokens: int | None = None
    max_query_tokens: int | None = None
    instruction: str = ""
    param: str = "documents"
    """The request's field for the documents, which errors and warnings name."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ranked:
    scores: list[float]
    """Each document's relevance, from 0 to 1."""
    tokens: int


Query = Count | Tokenize | Detokenize | Embed | Rerank


@dataclass(frozen=True)
class Answer:
    model: str
    value: int | list[int] | str | Embedded | Ranked
    warnings: tuple[str, ...] = ()

"""Tokenising the texts of one embedding or reranking request, and cutting those that may be cut."""

from simonlm.engine.llama.embedder import Encoder
from simonlm.engine.llama.reranker import Pair, Reranker
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.queries import Embed, Rerank

MAX_TOKEN_CHARS = 100
"""A text of over this many characters per token of `n_ctx` can't fit, so only its start is used."""
MAX_NAMED_INPUTS = 5


class EncoderInputs:
    def __init__(self, model: Encoder, name: str) -> None:
        self._vocabulary, self._n_ctx, self._name = model.vocabulary, model.n_ctx, name
        self._cut: list[str] = []

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self._cut:
            return ()
        named = ", ".join(f"`{param}`" for param in self._cut[:MAX_NAMED_INPUTS])
        more = len(self._cut) - MAX_NAMED_INPUTS
        named += f" and {more:,} more" if more > 0 else ""
        return (
            f"the end of {named} was left out to fit the {self._n_ctx:,} tokens of {self._name}",
        )

    def texts(self, request: Embed) -> list[list[int]]:
        leading, trailing = self._vocabulary.leading_tokens, self._vocabulary.trailing_tokens
        room, inputs = self._n_ctx - len(leading) - len(trailing), []
        for index, given in enumerate(request.inputs):
            param = f"input[{index}]"
            tokens, count = (
                self._tokenize(given) if isinstance(given, str) else self._ids(given, param)
            )
            kept = self._fitted(tokens, count, room, request.truncate, param)
            if not (leading or kept or trailing):
                raise BadRequest(f"`{param}` makes no token; leave it out", param)
            inputs.append([*leading, *kept, *trailing])
        return inputs

    def pairs(self, request: Rerank, model: Reranker) -> list[Pair]:
        room = self._n_ctx - len(model.pair([], []).tokens)
        documents = []
        for text in request.documents:
            tokens, count = self._tokenize(text)
            limit = request.max_document_tokens or count
            documents.append((tokens[: min(limit, room)], min(count, limit)))
        # A query that may be cut leaves the documents what they need, up to half of the room.
        longest = max(count for _, count in documents)
        query_room = room - min(longest, room // 2) if request.truncate else room
        query = self._fitted(*self._tokenize(request.query), query_room, request.truncate, "query")
        pairs = []
        for index, (tokens, count) in enumerate(documents):
            param = f"{request.param}[{index}]"
            document = self._fitted(tokens, count, room - len(query), request.truncate, param)
            pairs.append(model.pair(query, document))
        return pairs

    def _fitted(
        self, tokens: list[int], count: int, room: int, truncate: bool, param: str
    ) -> list[int]:
        if count > room and not truncate:
            total = count + self._n_ctx - room
            problem = f"`{param}` has {total:,} tokens and {self._name} holds {self._n_ctx:,}"
            raise PromptTooLong(f"{problem}; split it, or set `truncate`", param)
        if count > room:
            self._cut.append(param)
        return tokens[:room]

    def _tokenize(self, text: str) -> tuple[list[int], int]:
        """Return the text's tokens and their count. For a huge text: its first, and an estimate."""
        head = text[: MAX_TOKEN_CHARS * self._n_ctx]
        tokens = self._vocabulary.encode(head, parse_special=False)
        if head == text:
            return tokens, len(tokens)
        estimate = len(tokens) * len(text) // len(head)
        return tokens, max(estimate, len(text) // MAX_TOKEN_CHARS, self._n_ctx + 1)

    def _ids(self, given: tuple[int, ...], param: str) -> tuple[list[int], int]:
        """Return the ids between the special tokens at the two ends, and their count."""
        leading, trailing = self._vocabulary.leading_tokens, self._vocabulary.trailing_tokens
        tokens, end = list(given), len(given) - len(trailing)
        # LangChain sends tiktoken's ids by default. Those lack this model's special tokens at
        # the ends, such as [CLS] and [SEP], which is the only way to recognise them.
        ends = tokens[: len(leading)] + tokens[end:]
        if not ends or ends != leading + trailing:
            raise BadRequest(
                f"`{param}` may hold another tokenizer's ids; send the text (in LangChain, set "
                "check_embedding_ctx_length=False), or ids from /tokenize with `add_special`",
                param,
            )
        self._vocabulary.check(tokens, param)
        inner = tokens[len(leading) : end]
        return inner, len(inner)

"""Tokenising the texts of one embedding or reranking request, and cutting those that may be cut."""

from simonlm.catalogue.prompts import Prompts
from simonlm.engine.llama.embedder import Encoder
from simonlm.engine.llama.reranker import Pair, Reranker
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.queries import Embed, EncoderOptions, Rerank

MAX_TOKEN_CHARS = 100
"""A text of over this many characters per token of `n_ctx` can't fit, so only a part is used."""
MAX_NAMED_INPUTS = 5


class EncoderInputs:
    def __init__(self, model: Encoder, name: str, options: EncoderOptions) -> None:
        self._vocabulary, self._name, self._options = model.vocabulary, name, options
        self._n_ctx = model.n_ctx
        self._limit = int(min(model.n_ctx, options.max_tokens or model.n_ctx))
        self._cut: list[str] = []
        self._warnings: tuple[str, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self._cut:
            return self._warnings
        named = ", ".join(f"`{param}`" for param in self._cut[:MAX_NAMED_INPUTS])
        more = len(self._cut) - MAX_NAMED_INPUTS
        named += f" and {more:,} more" if more > 0 else ""
        part = "start" if self._options.keeps_end else "end"
        whose = f"of {self._name}" if self._limit == self._n_ctx else "that were asked for"
        cut = f"the {part} of {named} was left out to fit the {self._limit:,} tokens {whose}"
        return (*self._warnings, cut)

    def texts(self, request: Embed, prompts: Prompts) -> list[list[int]]:
        prompt, self._warnings = prompts.for_request(request)
        leading = self._vocabulary.leading_tokens if request.add_special else []
        trailing = self._vocabulary.trailing_tokens if request.add_special else []
        # A client that turns the special tokens off writes its own in the text.
        parse_special = not request.add_special
        # A prompt's final space belongs to the text's first token.
        prompt_size = len(self._tokenize(prompt.rstrip(), parse_special=parse_special)[0])
        inputs = []
        for index, given in enumerate(request.inputs):
            param, head = f"{request.param}[{index}]", leading
            if isinstance(given, str):
                tokens, count = self._tokenize(given, prompt, parse_special)
                head = leading + tokens[:prompt_size]
                tokens, count = tokens[prompt_size:], count - prompt_size
            else:
                tokens = self._ids(given, param, request.add_special)
                count = len(tokens)
            kept = self._fitted(tokens, count, self._room(len(head) + len(trailing)), param)
            if not (head or kept or trailing):
                raise BadRequest(f"`{param}` makes no token; leave it out", param)
            inputs.append([*head, *kept, *trailing])
        return inputs

    def pairs(self, request: Rerank, model: Reranker) -> list[Pair]:
        if request.instruction:
            self._warnings = (f"{self._name} takes no `instruction`, so it ranked without",)
        room = self._room(len(model.pair([], []).tokens))
        documents = [self._at_most(text, request.max_document_tokens) for text in request.documents]
        # A query that may be cut leaves the documents what they need, up to half of the room.
        longest = max(count for _, count in documents)
        query_room = room - min(longest, room // 2) if self._options.truncate else room
        asked = self._at_most(request.query, request.max_query_tokens)
        query = self._fitted(*asked, query_room, "query")
        pairs = []
        for index, (tokens, count) in enumerate(documents):
            document = self._fitted(tokens, count, room - len(query), f"{request.param}[{index}]")
            pairs.append(model.pair(query, document))
        return pairs

    def _room(self, fixed_tokens: int) -> int:
        if fixed_tokens >= self._limit:
            problem = f"the prompt and the special tokens fill all {self._limit:,} tokens"
            raise BadRequest(f"{problem}; raise `truncate_prompt_tokens`, or shorten the prompt")
        return self._limit - fixed_tokens

    def _fitted(self, tokens: list[int], count: int, room: int, param: str) -> list[int]:
        if count > room and not self._options.truncate:
            total = count + self._n_ctx - room
            problem = f"`{param}` has {total:,} tokens and {self._name} holds {self._n_ctx:,}"
            raise PromptTooLong(f"{problem}; split it, or set `truncate`", param)
        if count > room:
            self._cut.append(param)
        return self._kept(tokens, room)

    def _kept(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(0, len(tokens) - count) :] if self._options.keeps_end else tokens[:count]

    def _at_most(self, text: str, limit: int | None) -> tuple[list[int], int]:
        """Like `_tokenize`, for a text whose request has limited its tokens."""
        tokens, count = self._tokenize(text)
        count = min(count, limit or count)
        return self._kept(tokens, min(count, self._limit)), count

    def _tokenize(
        self, text: str, prompt: str = "", parse_special: bool = False
    ) -> tuple[list[int], int]:
        """Return the tokens and their count. For a huge text: those at one end, and an estimate."""
        size = MAX_TOKEN_CHARS * self._n_ctx
        part = text[-size:] if self._options.keeps_end else text[:size]
        tokens = self._vocabulary.encode(prompt + part, parse_special=parse_special)
        if part == text:
            return tokens, len(tokens)
        estimate = len(tokens) * len(text) // len(part)
        return tokens, max(estimate, len(text) // MAX_TOKEN_CHARS, self._n_ctx + 1)

    def _ids(self, given: tuple[int, ...], param: str, add_special: bool) -> list[int]:
        """Return the ids between the special tokens at the two ends, or all if none are added."""
        leading, trailing = self._vocabulary.leading_tokens, self._vocabulary.trailing_tokens
        tokens, end = list(given), len(given) - len(trailing)
        # LangChain sends tiktoken's ids by default. Those lack this model's special tokens at
        # the ends, such as [CLS] and [SEP], which is the only way to recognise them.
        ends = tokens[: len(leading)] + tokens[end:]
        if add_special and (not ends or ends != leading + trailing):
            raise BadRequest(
                f"`{param}` may hold another tokenizer's ids; send the text (in LangChain, set "
                "check_embedding_ctx_length=False), or ids from /tokenize with `add_special`",
                param,
            )
        self._vocabulary.check(tokens, param)
        return tokens[len(leading) : end] if add_special else tokens

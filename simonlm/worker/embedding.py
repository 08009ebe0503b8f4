"""Runs an embedding model. Jobs take turns batch by batch, so a large one delays no other."""

import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial

from simonlm.engine.llama.embedder import Embedder
from simonlm.errors import BadRequest, PromptTooLong, SimonError
from simonlm.queries import Answer, Detokenize, Embed, Embedded, Query, Tokenize
from simonlm.request import ChatRequest
from simonlm.worker.executors import Executors, client_error, executor_for
from simonlm.worker.messages import HEARTBEAT_SECONDS, Heartbeat, StepOutputs, ThreadShare
from simonlm.worker.token_queries import answer_token_query

MAX_TOKEN_CHARS = 100
"""A text of over this many characters per token of `n_ctx` can't fit, so only its start is used."""


class EmbeddingRunner:
    def __init__(
        self, model: Embedder, name: str, send: Callable[[StepOutputs | Heartbeat], None]
    ) -> None:
        self._model, self._name, self._send = model, name, send
        self._ready_jobs: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._share = ThreadShare()
        self._executors = Executors()
        self._jobs: dict[int, Iterator[Answer | None] | None] = {}
        """Each job's `_embed` generator, or None while its inputs are being tokenised."""
        self._lock = threading.Lock()

    def submit(self, job: int, request: ChatRequest | Query) -> None:
        self._jobs[job] = None
        prepare = partial(self._prepare, job, request)
        self._executors.submit(executor_for(request), job, prepare, partial(self._finish, job))

    def prefill_when_idle(self, request: ChatRequest) -> None:
        """Do nothing: an embedding model has no prefix cache, and refuses chat requests."""

    def set_thread_share(self, share: ThreadShare) -> None:
        self._share = share

    def cancel(self, job: int) -> None:
        self._executors.cancel(job)
        with self._lock:
            self._jobs.pop(job, None)

    def stop(self) -> None:
        self._ready_jobs.put(None)

    def run(self) -> None:
        while True:
            self._send(Heartbeat(waiting=max(0, len(self._jobs) - 1)))
            try:
                if (job := self._ready_jobs.get(timeout=HEARTBEAT_SECONDS)) is None:
                    return
            except queue.Empty:
                continue
            if batches := self._jobs.get(job):
                result: Answer | SimonError | None
                try:
                    result = next(batches)
                except Exception as error:
                    result = client_error(error, job)
                if result:
                    self._finish(job, result)
                else:
                    self._ready_jobs.put(job)

    def _finish(self, job: int, result: Answer | SimonError) -> None:
        self.cancel(job)
        self._send([(job, result)])

    def _prepare(self, job: int, request: ChatRequest | Query) -> None:
        """Runs in an executor, so that tokenising a large request delays no other job."""
        if isinstance(request, Tokenize | Detokenize):
            result = answer_token_query(request, self._model.vocabulary)
            self._finish(job, Answer(self._name, result))
            return
        if not isinstance(request, Embed):
            raise BadRequest(f"{self._name} only makes embeddings; name a chat model", "model")
        inputs = [self._tokenize(given, f"input[{i}]") for i, given in enumerate(request.inputs)]
        with self._lock:
            if job in self._jobs:
                self._jobs[job] = self._embed(inputs)
                self._ready_jobs.put(job)

    def _embed(self, inputs: list[list[int]]) -> Iterator[Answer | None]:
        """Yield None after each batch, and finally the answer."""
        vectors: list[bytes] = []
        while len(vectors) < len(inputs):
            batch = inputs[len(vectors) : len(vectors) + self._model.slots]
            while sum(map(len, batch)) > self._model.n_ctx:
                batch.pop()
            self._model.set_threads(self._share.of(self._model.threads))
            vectors += self._model.embed(batch)
            yield None
        yield Answer(self._name, Embedded(vectors, sum(map(len, inputs))))

    def _tokenize(self, given: str | tuple[int, ...], param: str) -> list[int]:
        vocabulary, n_ctx = self._model.vocabulary, self._model.n_ctx
        leading, trailing = list(vocabulary.leading_tokens), list(vocabulary.trailing_tokens)
        if isinstance(given, str):
            head = given[: MAX_TOKEN_CHARS * n_ctx]
            tokens = [*leading, *vocabulary.encode(head, parse_special=False), *trailing]
            count = len(tokens)
            if head != given:  # The text is too long in any case, so its count is estimated.
                estimate = count * len(given) // len(head)
                count = max(estimate, len(given) // MAX_TOKEN_CHARS, n_ctx + 1)
        else:
            tokens, count = list(given), len(given)
            # LangChain sends tiktoken's ids by default. Those lack this model's special tokens at
            # the ends, such as [CLS] and [SEP], which is the only way to recognise them.
            ends = tokens[: len(leading)] + tokens[len(tokens) - len(trailing) :]
            if not ends or ends != leading + trailing:
                raise BadRequest(
                    f"`{param}` may hold another tokenizer's ids; send the text (in LangChain, set "
                    "check_embedding_ctx_length=False), or ids from /tokenize with `add_special`",
                    param,
                )
            vocabulary.check(tokens, param)
        if not tokens:
            raise BadRequest(f"`{param}` makes no token; leave it out", param)
        if count > n_ctx:
            problem = f"`{param}` has {count:,} tokens and {self._name} holds {n_ctx:,}; split it"
            raise PromptTooLong(problem, param)
        return tokens

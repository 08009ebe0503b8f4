"""An embedding model at work. Requests take turns by the batch, so none holds up another."""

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

Work = Iterator[Answer | None]
LONGEST_TOKEN = 100
"""Characters. A text that is too long even in such tokens is refused uncounted."""


class EmbeddingRunner:
    def __init__(
        self, model: Embedder, name: str, send: Callable[[StepOutputs | Heartbeat], None]
    ) -> None:
        self._model, self._name, self._send = model, name, send
        self._turns: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._share = ThreadShare()
        self._executors = Executors()
        self._work: dict[int, Work | None] = {}
        """None while the job's inputs are being tokenised."""
        self._lock = threading.Lock()

    def submit(self, job: int, request: ChatRequest | Query) -> None:
        self._work[job] = None
        prepare = partial(self._prepare, job, request)
        self._executors.submit(executor_for(request), job, prepare, partial(self._end, job))

    def prefill_when_idle(self, request: ChatRequest) -> None:
        """It will be refused."""

    def share(self, share: ThreadShare) -> None:
        self._share = share

    def cancel(self, job: int) -> None:
        self._executors.cancel(job)
        with self._lock:
            self._work.pop(job, None)

    def stop(self) -> None:
        self._turns.put(None)

    def run(self) -> None:
        while True:
            self._send(Heartbeat(waiting=max(0, len(self._work) - 1)))
            try:
                if (job := self._turns.get(timeout=HEARTBEAT_SECONDS)) is None:
                    return
            except queue.Empty:
                continue
            if work := self._work.get(job):
                result: Answer | SimonError | None
                try:
                    result = next(work)
                except Exception as error:
                    result = client_error(error, job)
                if result:
                    self._end(job, result)
                else:
                    self._turns.put(job)

    def _end(self, job: int, result: Answer | SimonError) -> None:
        self.cancel(job)
        self._send([(job, result)])

    def _prepare(self, job: int, request: ChatRequest | Query) -> None:
        """Beside the model's thread, so that tokenising a large request holds up no other."""
        if isinstance(request, Tokenize | Detokenize):
            self._end(job, Answer(self._name, answer_token_query(request, self._model.vocabulary)))
            return
        if not isinstance(request, Embed):
            raise BadRequest(f"{self._name} only makes embeddings; name a chat model", "model")
        inputs = [self._tokens(given, f"input[{i}]") for i, given in enumerate(request.inputs)]
        with self._lock:
            if job in self._work:
                self._work[job] = self._embed(inputs)
                self._turns.put(job)

    def _embed(self, inputs: list[list[int]]) -> Work:
        vectors: list[bytes] = []
        while len(vectors) < len(inputs):
            batch = inputs[len(vectors) : len(vectors) + self._model.slots]
            while sum(map(len, batch)) > self._model.n_ctx:
                batch.pop()
            self._model.set_threads(self._share.of(self._model.threads))
            vectors += self._model.embed(batch)
            yield None
        yield Answer(self._name, Embedded(vectors, sum(map(len, inputs))))

    def _tokens(self, given: str | tuple[int, ...], param: str) -> list[int]:
        vocabulary, n_ctx = self._model.vocabulary, self._model.n_ctx
        if isinstance(given, str):
            counted = given[: LONGEST_TOKEN * n_ctx]
            own = vocabulary.encode(counted, parse_special=False)
            tokens = [*vocabulary.leading_tokens, *own, *vocabulary.trailing_tokens]
            count = max(len(tokens) * len(given) // len(counted), len(given) // LONGEST_TOKEN)
            count = count if counted == given else max(count, n_ctx + 1)
        else:
            tokens, count = list(given), len(given)
            # Only the special tokens tell this model's ids from those that LangChain sends.
            marks = [*vocabulary.leading_tokens, *vocabulary.trailing_tokens]
            ends = (
                tokens[: len(vocabulary.leading_tokens)]
                + tokens[len(tokens) - len(vocabulary.trailing_tokens) :]
            )
            if not marks or ends != marks:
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

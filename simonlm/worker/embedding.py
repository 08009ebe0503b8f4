"""Runs an embedding model or a reranker. Jobs take turns by batch, so none delays another."""

import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from simonlm.catalogue.prompts import Prompts
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.reranker import Reranker
from simonlm.errors import BadRequest, SimonError
from simonlm.queries import Answer, Detokenize, Embed, Embedded, Ranked, Rerank, Tokenize
from simonlm.request import ChatRequest
from simonlm.worker.encoder_inputs import EncoderInputs
from simonlm.worker.executors import Executors, client_error, executor_for
from simonlm.worker.messages import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    LoadRequest,
    Request,
    StepOutputs,
    ThreadShare,
)
from simonlm.worker.token_queries import answer_token_query

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 2048
"""Attention costs the square of a batch's tokens, although each input attends only to itself."""
Input = TypeVar("Input")
Result = TypeVar("Result")


class EmbeddingRunner:
    def __init__(
        self,
        model: Embedder | Reranker,
        load: LoadRequest,
        send: Callable[[StepOutputs | Heartbeat], None],
    ) -> None:
        self._model, self._name, self._send = model, load.name, send
        self._prompts = Prompts.of(load.name, load.entry, model.metadata)
        self._ready_jobs: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._share = ThreadShare()
        self._executors = Executors()
        self._jobs: dict[int, Iterator[Answer[Any] | None] | None] = {}
        """Each job's `_run` generator, or None while its inputs are being tokenised."""
        self._lock = threading.Lock()

    def submit(self, job: int, request: Request) -> None:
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
                result: Answer[Any] | SimonError | None
                try:
                    result = next(batches)
                except Exception as error:
                    result = client_error(error, job)
                if result:
                    self._finish(job, result)
                else:
                    self._ready_jobs.put(job)

    def _finish(self, job: int, result: Answer[Any] | SimonError) -> None:
        self.cancel(job)
        self._send([(job, result)])

    def _prepare(self, job: int, request: Request) -> None:
        """Runs in an executor, so that tokenising a large request delays no other job."""
        if isinstance(request, Tokenize | Detokenize):
            result = answer_token_query(request, self._model.vocabulary)
            self._finish(job, Answer(self._name, result))
            return
        batches = self._batches_for(request)
        with self._lock:
            if job in self._jobs:
                self._jobs[job] = batches
                self._ready_jobs.put(job)

    def _batches_for(self, request: Request) -> Iterator[Answer[Any] | None]:
        model = self._model
        if isinstance(request, Embed) and isinstance(model, Embedder):
            inputs = EncoderInputs(model, self._name, request.options)
            texts = inputs.texts(request, self._prompts)
            embed = partial(model.embed, normalize=request.normalize)
            return self._run(embed, texts, list(map(len, texts)), Embedded, inputs.warnings)
        if isinstance(request, Rerank) and isinstance(model, Reranker):
            inputs = EncoderInputs(model, self._name, request.options)
            pairs = inputs.pairs(request, model)
            lengths = [len(pair.tokens) for pair in pairs]
            return self._run(model.score, pairs, lengths, Ranked, inputs.warnings)
        wanted = {Embed: "an embedding model", Rerank: "a reranker"}.get(
            type(request), "a chat model"
        )
        does = "makes embeddings" if isinstance(model, Embedder) else "reranks"
        raise BadRequest(f"{self._name} only {does}; name {wanted}", "model")

    def _run(
        self,
        encode: Callable[[list[Input]], list[Result]],
        inputs: list[Input],
        lengths: list[int],
        collect: Callable[[list[Result], int], Embedded | Ranked],
        warnings: tuple[str, ...],
    ) -> Iterator[Answer[Any] | None]:
        """Yield None after each batch, and finally the answer."""
        model, results = self._model, list[Result]()
        budget = min(model.n_ctx, GPU_BATCH_TOKENS if model.config.gpu_layers else CPU_BATCH_TOKENS)
        while (start := len(results)) < len(inputs):
            totals = accumulate(lengths[start : start + model.slots])
            count = max(1, sum(total <= budget for total in totals))
            model.set_threads(self._share.of(model.threads))
            results += encode(inputs[start : start + count])
            yield None
        yield Answer(self._name, collect(results, sum(lengths)), warnings)

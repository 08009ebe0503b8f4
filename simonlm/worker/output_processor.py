"""The thread that feeds the engine's outputs to each job's `OutputParser` and sends the events."""

import queue
import time
from collections.abc import Callable
from functools import partial

from simonlm.chat.output_parser import OutputParser
from simonlm.engine.job import JobFailure, Output, ProgressOutput, PromptOutput, TokenOutput
from simonlm.errors import SimonError
from simonlm.events import Started
from simonlm.worker.executors import Executors, Kind, client_error
from simonlm.worker.messages import Cancel, StepOutputs

MAX_BUFFER_SECONDS = 0.03  # Tokens are delayed by at most about two screen frames.
JobUpdate = OutputParser | Cancel | Output
"""The parser of a job that the engine has just accepted, a cancellation, or an engine output."""


class OutputProcessor:
    def __init__(
        self,
        model: str,
        send: Callable[[StepOutputs], None],
        executors: Executors,
        cancel: Callable[[int], None],
        on_done: Callable[[OutputParser], None],
        buffers: bool = True,
    ) -> None:
        self._model, self._send, self._executors = model, send, executors
        self._cancel, self._on_done = cancel, on_done
        self._updates: queue.SimpleQueue[list[JobUpdate]] = queue.SimpleQueue()
        self._parsers: dict[int, OutputParser] = {}
        self._buffer: list[Output] = []
        self._buffer_seconds = MAX_BUFFER_SECONDS if buffers else 0.0
        self._deadline = 0.0
        """When the oldest token in the buffer is due."""
        self._awaiting_text: set[int] = set()
        """The jobs that have no text yet. Buffering would add to their time to first token."""

    def submit(self, updates: list[JobUpdate]) -> None:
        """Queue buffered tokens and then `updates`, with no delay. Call on the engine thread."""
        if updates := [*self._buffer, *updates]:
            self._buffer = []
            self._updates.put(updates)
        for update in updates:
            if isinstance(update, OutputParser):
                self._awaiting_text.add(update.job.id)
            elif self._awaiting_text and _has_text_or_ends(update):
                self._awaiting_text.discard(update.job)

    def submit_step(self, outputs: list[Output], step_seconds: float) -> None:
        """Batch fast steps' tokens, since sending wakes threads that compete with the engine's."""
        now = time.monotonic()
        if not self._buffer:
            self._deadline = now + self._buffer_seconds
        if now + step_seconds < self._deadline and all(
            isinstance(output, TokenOutput) and output.job not in self._awaiting_text
            for output in outputs
        ):
            self._buffer += outputs
        else:
            self.submit([*outputs])

    def run(self) -> None:
        """Runs while the engine takes its next step. An exception fails only its own job."""
        while True:
            outputs: StepOutputs = []
            ended: list[OutputParser] = []
            for update in self._updates.get():
                job = update.job.id if isinstance(update, OutputParser) else update.job
                try:
                    outputs += self._process(job, update)
                    # The server unpickles each message on its event loop, so an echo goes in parts.
                    while isinstance(update, PromptOutput) and outputs:
                        self._send_outputs([outputs.pop(0)])
                    if job in self._parsers and self._parsers[job].ended:
                        ended.append(self._parsers.pop(job))
                except BaseException as error:
                    self._abort(job)
                    outputs.append((job, client_error(error, job)))
            self._send_outputs(outputs)
            for parser in ended:
                job = parser.job.id
                try:
                    if parser.needs_validation:
                        finish, fail = partial(self._finish, parser), partial(self._fail, job)
                        is_low = parser.job.priority.is_low
                        kind: Kind = "low priority" if is_low else "validation"
                        self._executors.submit(kind, job, finish, fail)
                    else:
                        self._finish(parser)
                except BaseException as error:
                    self._fail(job, client_error(error, job))

    def _process(self, job: int, update: JobUpdate) -> StepOutputs:
        if isinstance(update, OutputParser):
            self._parsers[job] = update
            return [(job, Started(self._model, len(update.job.prompt), update.truncation))]
        if isinstance(update, Cancel | JobFailure):
            self._parsers.pop(job, None)
            self._executors.cancel(job)
            return [(job, update.error)] if isinstance(update, JobFailure) else []
        if isinstance(update, ProgressOutput):
            return [(job, update.event)]
        parser = self._parsers.get(job)
        return [(job, event) for event in parser.parse(update)] if parser else []

    def _send_outputs(self, outputs: StepOutputs) -> None:
        try:
            if outputs:
                self._send(outputs)
        except Exception:  # An output can't be pickled. Send them one by one to find its job.
            for job, output in outputs:
                try:
                    self._send([(job, output)])
                except Exception as error:
                    self._fail(job, client_error(error, job))

    def _finish(self, parser: OutputParser) -> None:
        self._send([(parser.job.id, parser.done())])
        self._on_done(parser)

    def _fail(self, job: int, error: SimonError) -> None:
        self._abort(job)
        self._send([(job, error)])

    def _abort(self, job: int) -> None:
        self._parsers.pop(job, None)
        self._cancel(job)


def _has_text_or_ends(update: Cancel | Output) -> bool:
    if isinstance(update, TokenOutput):
        return bool(update.pieces)
    return not isinstance(update, ProgressOutput | PromptOutput)

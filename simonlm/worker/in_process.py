"""Runs a model in this process, for a host such as ZeroGPU that allows no child processes."""

import itertools
import queue
import threading
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace

from simonlm.chat.sandbox import run_inline
from simonlm.worker.loaders import load_runner
from simonlm.worker.messages import FINAL_OUTPUTS, JobOutput, LoadRequest, Request, StepOutputs


class InProcessModel:
    def __init__(self, load: LoadRequest) -> None:
        self.name = load.name
        self._steps: queue.SimpleQueue[StepOutputs] = queue.SimpleQueue()
        self._job_ids = itertools.count()
        # The host takes the GPU away between calls, so no idle work can run.
        settings = load.settings.model_copy(update={"idle_prefill": False, "disk_cache_bytes": 0})
        self._runner, _ = load_runner(replace(load, settings=settings), self._send, run_inline)
        self._thread = threading.Thread(target=self._runner.run, daemon=True)
        self._thread.start()

    def answer(self, request: Request) -> Generator[JobOutput, None, None]:
        """Run one request at a time. Errors are yielded, and closing the generator cancels."""
        self._runner.submit(job := next(self._job_ids), request)
        try:
            while self._thread.is_alive():
                with suppress(queue.Empty):
                    for output_job, output in self._steps.get(timeout=1):
                        if output_job == job:
                            yield output
                            if isinstance(output, FINAL_OUTPUTS):
                                return
            raise RuntimeError(f"the engine of {self.name} failed")
        finally:
            self._runner.cancel(job)

    def _send(self, message: object) -> None:
        if isinstance(message, list):  # Heartbeats are dropped.
            self._steps.put(message)

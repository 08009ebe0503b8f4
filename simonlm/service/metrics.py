"""What an operator watches: Prometheus metrics, and the facts for a request's line in the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from simonlm.errors import SimonError
from simonlm.events import Done
from simonlm.service.local import LocalModel
from simonlm.worker.messages import Heartbeat

FIRST_TOKEN = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
PER_TOKEN = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)
GAUGES = {
    "loaded": "Whether the model is in memory.",
    "queue_depth": "Requests that wait for the model to load, and choices that wait for a turn.",
    "kv_used_tokens": "Tokens in the KV pool, idle prefixes included.",
    "kv_size_tokens": "The KV pool's present size.",
}

log_fields: ContextVar[dict[str, object]] = ContextVar("facts")
"""Of the HTTP request that is being served, for its line in the log. Never any of its text."""


@dataclass
class Observation:
    model: str = ""
    """Empty until one has begun to answer, so that clients can't invent labels."""
    done: Done | None = None


class Metrics:
    def __init__(self, models: list[LocalModel]) -> None:
        self._models = models
        self.registry = registry = CollectorRegistry()
        self._requests = Counter(
            "simonlm_requests",
            "By ok, left or an error's code.",
            ["model", "outcome"],
            registry=registry,
        )
        self._tokens = Counter(
            "simonlm_tokens", "By how they were obtained.", ["model", "how"], registry=registry
        )
        self._first_token, self._per_token = (
            Histogram(
                f"simonlm_{name}_seconds", text, ["model"], registry=registry, buckets=buckets
            )
            for name, text, buckets in (
                ("first_token", "From a request's arrival.", FIRST_TOKEN),
                ("per_token", "A reply's mean, after its first token.", PER_TOKEN),
            )
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    @contextmanager
    def observing(self) -> Iterator[Observation]:
        seen, outcome, noted = Observation(), "left", log_fields.get({})
        try:
            yield seen
            outcome = "ok"
        except Exception as error:
            outcome = error.code if isinstance(error, SimonError) else SimonError.code
            raise
        finally:
            outcome = "ok" if seen.done else outcome
            self._requests.labels(seen.model, outcome).inc()
            noted.update(model=seen.model, outcome=outcome)
            if seen.done:
                self._count(seen.model, seen.done)
                noted.update(vars(seen.done.usage), first_token_ms=seen.done.timings.first_token_ms)

    def collect(self) -> Iterator[Metric]:
        gauges = [
            GaugeMetricFamily(f"simonlm_{n}", text, labels=["model"]) for n, text in GAUGES.items()
        ]
        loads = CounterMetricFamily("simonlm_loads", "Loads of the model.", labels=["model"])
        restarts = CounterMetricFamily("simonlm_restarts", "Loads after a death.", labels=["model"])
        for model in self._models:
            heartbeat = model.worker.heartbeat if model.worker and model.loaded else Heartbeat()
            values = (
                model.loaded,
                len(model.queued) + heartbeat.waiting,
                heartbeat.kv_used,
                heartbeat.kv_cells,
            )
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([model.name], value)
            loads.add_metric([model.name], model.loads)
            restarts.add_metric([model.name], model.restarts)
        yield from (*gauges, loads, restarts)

    def _count(self, model: str, done: Done) -> None:
        timings, written = done.timings, done.usage.completion_tokens
        for how, count in {
            "cached": timings.cached_tokens,
            "evaluated": timings.evaluated_tokens,
            "guessed": timings.accepted_tokens,
            "forced": timings.forced_tokens,
            "sampled": written - timings.accepted_tokens - timings.forced_tokens,
        }.items():
            self._tokens.labels(model, how).inc(max(0, count))
        self._first_token.labels(model).observe(timings.first_token_ms / 1000)
        if written > 1:
            seconds = (timings.total_ms - timings.first_token_ms) / 1000
            self._per_token.labels(model).observe(seconds / (written - 1))

"""Prometheus metrics, and the fields of each request's log line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from simonlm.errors import SimonError
from simonlm.events import Done
from simonlm.service.local_model import LocalModel
from simonlm.worker.messages import Heartbeat

TTFT_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
TPOT_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)
HELP = {
    "requests": "Requests by outcome: ok, left (the client disconnected) or an error code.",
    "tokens": "Tokens: cached, evaluated (prefill), guessed (accepted draft), forced or sampled.",
    "branches": "Requests by the branch that a router chose.",
    "ttft": "Time to first token, from the request's arrival.",
    "tpot": "Mean time per output token of a reply, after its first token.",
    "loaded": "Whether the model is in memory.",
    "queue_depth": "Requests waiting for the model to load, and sequences waiting to be scheduled.",
    "kv_used_tokens": "Tokens in the KV cache, including cached prefixes.",
    "kv_size_tokens": "The current capacity of the KV cache.",
    "loads": "Times that the model was loaded.",
    "restarts": "Times that the model was loaded again after its process died.",
    "steps": "Batches decoded since the model was loaded.",
    "graph_builds": "Steps whose shape changed, so that llama.cpp built its compute graph again.",
    "host_seconds": "Time between one step's logits and the next step's decode, while busy.",
}

log_fields: ContextVar[dict[str, object]] = ContextVar("log_fields")
"""The fields of the current HTTP request's log line. They never hold a prompt or a reply."""


@dataclass
class RequestRecord:
    model: str = ""
    """The `model` label. It is the model that answered, if any, so clients can't invent labels."""
    done: Done | None = None


class Metrics:
    def __init__(self, models: Iterable[LocalModel]) -> None:
        self._models = models
        self.registry = CollectorRegistry()
        counter = partial(Counter, namespace="simonlm", registry=self.registry)
        histogram = partial(Histogram, namespace="simonlm", registry=self.registry)
        self._requests = counter("requests", HELP["requests"], ["model", "outcome"])
        self._tokens = counter("tokens", HELP["tokens"], ["model", "how"])
        self.branches = counter("branches", HELP["branches"], ["router", "branch"])
        self._ttft = histogram("first_token_seconds", HELP["ttft"], ["model"], buckets=TTFT_BUCKETS)
        self._tpot = histogram("per_token_seconds", HELP["tpot"], ["model"], buckets=TPOT_BUCKETS)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    @contextmanager
    def record_request(self) -> Iterator[RequestRecord]:
        record, outcome, fields = RequestRecord(), "left", log_fields.get({})
        try:
            yield record
            outcome = "ok"
        except Exception as error:
            outcome = error.code if isinstance(error, SimonError) else SimonError.code
            raise
        finally:
            outcome = "ok" if record.done else outcome
            self._requests.labels(record.model, outcome).inc()
            fields.update(model=record.model, outcome=outcome)
            if done := record.done:
                self._record_reply(record.model, done)
                fields.update(vars(done.usage), first_token_ms=done.timings.first_token_ms)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this on each scrape, for the metrics that the pool keeps."""
        gauges = ("loaded", "queue_depth", "kv_used_tokens", "kv_size_tokens")
        counters = ("loads", "restarts", "steps", "graph_builds", "host_seconds")
        families: list[GaugeMetricFamily | CounterMetricFamily] = [
            *(GaugeMetricFamily(f"simonlm_{n}", HELP[n], labels=["model"]) for n in gauges),
            *(CounterMetricFamily(f"simonlm_{n}", HELP[n], labels=["model"]) for n in counters),
        ]
        for model in self._models:
            beat = model.worker.heartbeat if model.worker else Heartbeat()
            waiting = len(model.queued) + beat.waiting
            values = (
                *(model.loaded, waiting, beat.kv_used, beat.kv_cells),
                *(model.loads, model.restarts, *astuple(beat.counts)),
            )
            for family, value in zip(families, values, strict=True):
                family.add_metric([model.name], value)
        yield from families

    def _record_reply(self, model: str, done: Done) -> None:
        timings, generated = done.timings, done.usage.completion_tokens
        for how, count in {
            "cached": timings.cached_tokens,
            "evaluated": timings.evaluated_tokens,
            "guessed": timings.accepted_tokens,
            "forced": timings.forced_tokens,
            "sampled": generated - timings.accepted_tokens - timings.forced_tokens,
        }.items():
            self._tokens.labels(model, how).inc(max(0, count))
        self._ttft.labels(model).observe(timings.first_token_ms / 1000)
        if generated > 1:
            seconds = (timings.total_ms - timings.first_token_ms) / 1000
            self._tpot.labels(model).observe(seconds / (generated - 1))

"""The threads of a model's process, with a tiny model: every job ends, and none blocks another."""

import queue
import threading
import time
from collections import defaultdict
from dataclasses import replace

import pytest

from scripts import models, random_models
from simonlm.catalogue.entries import ModelEntry
from simonlm.chat.input_processor import InputProcessor
from simonlm.chat.output_parser import OutputParser
from simonlm.chat.sandbox import run_inline
from simonlm.engine import grammar
from simonlm.engine.cancellation import raise_if_cancelled
from simonlm.engine.generation import Generation
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.header import read_model_info
from simonlm.engine.machine import ThreadShare
from simonlm.errors import BadRequest, SimonError
from simonlm.events import Done
from simonlm.queries import Answer, Detokenize, Embed, Tokenize
from simonlm.request import ChatRequest, Message, Schema
from simonlm.settings import Settings
from simonlm.worker import token_queries
from simonlm.worker.idle_queue import MAX_IDLE_JOBS
from simonlm.worker.ipc import frame
from simonlm.worker.loaders import load_runner
from simonlm.worker.messages import Heartbeat, LoadRequest, TokenCounts
from simonlm.worker.runner import QUIET_SECONDS
from tests.support.server import wait_until
from tests.support.vocabularies import vocabulary

HI = ChatRequest((Message("user", "Hi"),), max_tokens=4)
WITH_SCHEMA = ChatRequest(HI.messages, max_tokens=8, schema=Schema({"type": "boolean"}))


class Panic(BaseException):
    """Like a Rust library's PanicException, this is not caught by `except Exception`."""


class Running:
    def __init__(self, path):
        settings = Settings(disk_cache_bytes=0, n_threads=1, tune_kernels=False)
        task = read_model_info(path).task
        load = LoadRequest("tiny", path, ModelEntry(path=path), settings, task=task)
        self._results = defaultdict(queue.SimpleQueue)
        self.heartbeats = []
        self.runner, _ = load_runner(load, self._send, run_inline)
        self.thread = threading.Thread(target=self.runner.run, daemon=True)
        self.thread.start()

    def _send(self, step):
        frame(step)
        if isinstance(step, Heartbeat):
            self.heartbeats.append(step)
            return
        for job, item in step:
            if isinstance(item, Done | Answer | SimonError):
                self._results[job].put(item)

    def result(self, job, request):
        self.runner.submit(job, request)
        return self._results[job].get(timeout=30)

    def last_tokens(self, job):
        """Wait until the heartbeats have reported the job, and have then dropped it."""
        wait_until(lambda: any(job in beat.tokens for beat in self.heartbeats))
        wait_until(lambda: job not in self.heartbeats[-1].tokens)
        return [beat.tokens[job] for beat in self.heartbeats if job in beat.tokens][-1]

    def stop(self):
        self.runner.stop()
        self.thread.join()


@pytest.fixture
def tiny(tmp_path):
    yield (running := Running(random_models.tiny("qwen3", tmp_path / "tiny.gguf")))
    running.stop()


def raising(error):
    def fail(*_):
        raise error("a secret")

    return fail


@pytest.mark.parametrize("error", [KeyError, Panic])
@pytest.mark.parametrize(
    ("owner", "method", "checked"),
    [
        (InputProcessor, "prepare", False),
        (Generation, "_enter_phase", False),
        (OutputParser, "parse", False),
        (OutputParser, "done", False),
        (OutputParser, "done", True),
    ],
)
def test_an_unexpected_exception_ends_its_own_job_with_an_error(
    tiny, monkeypatch, owner, method, checked, error
):
    monkeypatch.setattr(OutputParser, "needs_validation", checked)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, raising(error))
        result = tiny.result(0, HI)
    assert type(result) is SimonError and "secret" not in str(result)
    assert isinstance(tiny.result(1, HI), Done)


@pytest.mark.heavy
@pytest.mark.parametrize("asked", [replace(HI, n=3), replace(HI, max_tokens=0)])
def test_the_heartbeats_end_with_the_tokens_of_the_reply(tiny, asked):
    tiny.result(0, HI)
    assert TokenCounts.of(tiny.result(1, asked)) == tiny.last_tokens(1)


@pytest.mark.heavy
def test_the_heartbeats_have_the_tokens_of_a_job_that_failed_or_was_cancelled(tiny, monkeypatch):
    monkeypatch.setattr(Generation, "sample", raising(KeyError))
    assert isinstance(tiny.result(0, HI), SimonError)
    assert tiny.last_tokens(0).evaluated > 2

    def embed_and_leave(_, inputs, normalize):
        encoder.runner.cancel(0)
        return [b""] * len(inputs)

    monkeypatch.setattr(Embedder, "embed", embed_and_leave)
    encoder = Running(models.gguf(models.MINILM))
    encoder.runner.submit(0, Embed(("word " * 198,) * 5))
    assert encoder.last_tokens(0) == TokenCounts(evaluated=400)  # A batch holds two inputs.
    encoder.stop()


def test_an_event_that_cannot_be_sent_ends_its_own_job_with_an_error(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OutputParser, "parse", lambda *_: [lambda: "no pickle holds a lambda"])
        assert type(tiny.result(0, HI)) is SimonError
    assert isinstance(tiny.result(1, HI), Done)


@pytest.mark.parametrize("error", [KeyError, Panic])
def test_a_failed_idle_prefill_is_only_logged(tiny, monkeypatch, caplog, error):
    monkeypatch.setattr(InputProcessor, "next_turn_prefill", raising(error))
    tiny.result(0, HI)
    wait_until(lambda: "a secret" in caplog.text, 30)
    assert isinstance(tiny.result(1, HI), Done)


def test_an_idle_model_gets_ready_for_its_first_grammar_once(request, monkeypatch):
    built, build = [], grammar._tokens_of
    monkeypatch.setattr(grammar, "_tokens_of", lambda words: built.append(words) or build(words))
    tiny = request.getfixturevalue("tiny")
    wait_until(lambda: built, 30)
    tiny.result(0, WITH_SCHEMA)
    assert len(built) == len(set(built))


class Endless:
    """A stand-in for work that goes on until it is cancelled."""

    def __init__(self):
        self.started, self.stopped = [], []

    def __call__(self, *_):
        self.started.append(None)
        try:
            for _ in range(6000):
                raise_if_cancelled()
                time.sleep(0.01)
        finally:
            self.stopped.append(None)


def test_preparing_an_idle_prefill_holds_up_no_request(tiny, monkeypatch):
    monkeypatch.setattr(InputProcessor, "prefix_prefill", endless := Endless())
    tiny.runner.prefill_when_idle(HI)
    wait_until(lambda: endless.started, 30)
    monkeypatch.setattr(InputProcessor, "prefix_prefill", raising(BadRequest))
    assert isinstance(tiny.result(0, HI), Done)
    wait_until(lambda: endless.stopped, 30)


def test_idle_jobs_are_prepared_only_when_allowed_and_only_the_newest(tiny, monkeypatch):
    prepared, prefix_prefill = [], InputProcessor.prefix_prefill

    def record(processor, job, request):
        prepared.append(request.messages[0].text)
        return prefix_prefill(processor, job, request)

    monkeypatch.setattr(InputProcessor, "prefix_prefill", record)
    tiny.runner.set_thread_share(ThreadShare(may_prefill_when_idle=False))
    prompts = [str(number) for number in range(20)]
    for prompt in prompts:
        tiny.runner.prefill_when_idle(ChatRequest((Message("system", prompt), *HI.messages)))
    time.sleep(2 * QUIET_SECONDS)
    assert not prepared
    tiny.runner.set_thread_share(ThreadShare())
    wait_until(lambda: prepared == prompts[::-1][:MAX_IDLE_JOBS], 30)


def test_the_newest_idle_job_is_prefilled_before_an_older_one_is_prepared(tiny, monkeypatch):
    endless, prefix_prefill = Endless(), InputProcessor.prefix_prefill

    def slow_if_old(processor, job, request):
        slow = request.messages[0].text == "old"
        return (endless if slow else prefix_prefill)(processor, job, request)

    monkeypatch.setattr(InputProcessor, "prefix_prefill", slow_if_old)
    tiny.runner.set_thread_share(ThreadShare(may_prefill_when_idle=False))
    old, new = (
        ChatRequest((Message("system", text), *HI.messages), max_tokens=1)
        for text in ("old", "new " * 40)
    )
    tiny.runner.prefill_when_idle(old)
    tiny.runner.prefill_when_idle(new)
    tiny.runner.set_thread_share(ThreadShare())
    wait_until(lambda: endless.started, 30)
    assert tiny.result(0, new).usage.cached_tokens >= 40
    tiny.runner.set_thread_share(ThreadShare(may_prefill_when_idle=False))
    wait_until(lambda: endless.stopped, 30)


@pytest.mark.parametrize(
    "heavy", [Tokenize("a" * 10**6), ChatRequest((Message("user", "a" * 10**6),)), WITH_SCHEMA]
)
def test_heavy_requests_hold_up_no_short_chat_and_stop_when_their_clients_go(
    tiny, monkeypatch, heavy
):
    endless, prepare = Endless(), InputProcessor.prepare
    monkeypatch.setitem(tiny.runner._handlers, Tokenize, endless)
    monkeypatch.setattr(
        InputProcessor,
        "prepare",
        lambda *args: (endless if args[2] is heavy else prepare)(*args),
    )
    for job in range(20):
        tiny.runner.submit(job, heavy)
    assert isinstance(tiny.result(99, HI), Done)
    assert endless.started and not endless.stopped
    for job in reversed(range(20)):
        tiny.runner.cancel(job)
    wait_until(lambda: len(endless.stopped) == len(endless.started), 30)
    assert len(endless.started) <= 3


def test_an_embedding_model_outlives_a_failure_and_a_long_lookup(monkeypatch):
    running = Running(models.gguf(models.MINILM))
    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "embed", raising(RuntimeError))
        assert type(running.result(0, Embed(("a",)))) is SimonError
    monkeypatch.setitem(running.runner._handlers, Tokenize, endless := Endless())
    running.runner.submit(1, Tokenize("a" * 10**6))
    assert isinstance(running.result(2, Embed(("a",))), Answer)
    running.runner.cancel(1)
    wait_until(lambda: endless.stopped, 30)
    running.stop()


def test_an_empty_text_is_embedded_as_its_special_tokens():
    running = Running(models.gguf(models.MINILM))
    assert isinstance(running.result(0, Embed(("",))), Answer)
    running.stop()


def test_a_lookup_whose_answer_would_be_huge_is_refused():
    words = vocabulary("qwen2")
    (wide,) = words.encode(" " * 128)
    with pytest.raises(BadRequest, match="8,388,608 bytes"):
        token_queries.detokenize(words, Detokenize((wide,) * 70_000))
    with pytest.raises(BadRequest, match="2,097,152 bytes"):
        token_queries.tokenize(words, Tokenize("😀" * 600_000))

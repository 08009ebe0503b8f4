"""The pool with real processes and tiny models: stalled loads, core sharing and changed files."""

import asyncio
import re
import socketserver
import time
from collections import defaultdict
from contextlib import suppress

import psutil
import pytest

from scripts import models, random_models
from simonlm.catalogue.entries import ModelEntry
from simonlm.engine import machine
from simonlm.engine.llama import kernels
from simonlm.engine.llama.library import binding
from simonlm.engine.llama.quantize import quantize
from simonlm.engine.machine import ThreadShare
from simonlm.errors import BadRequest, CantFetch, ModelError, Overloaded, TooLarge, Unavailable
from simonlm.queries import Embed, Tokenize
from simonlm.request import LOW, ChatRequest, Message
from simonlm.service import local_model
from simonlm.service.local_model import LocalModel, State
from simonlm.service.local_target import LocalTarget
from simonlm.service.pool import ModelPool
from simonlm.settings import Settings
from simonlm.worker.children import inspect_model
from simonlm.worker.ipc import ChildProcess
from simonlm.worker.messages import Cancel
from tests.support.server import is_gone

pytestmark = pytest.mark.heavy


@pytest.fixture
def tiny(tmp_path):
    return ModelEntry(path=random_models.tiny("qwen3", tmp_path / "tiny.gguf"))


@pytest.fixture
def run(tmp_path):
    """Runs an async function with a pool of the given models.toml entries and settings."""

    def run(scenario, entries, **settings):
        async def main():
            pool = ModelPool(entries, Settings(cache_dir=tmp_path / "cache", **settings))
            try:
                await asyncio.wait_for(scenario(pool), 120)
            finally:
                await pool.close(Unavailable("closed"))

        asyncio.run(main())

    return run


@pytest.fixture
def suspend_next(monkeypatch):
    """Suspends the next process of the given module as soon as it exists."""
    spawn, to_suspend = ChildProcess.spawn, {}

    async def spawn_and_suspend(module):
        child = await spawn(module)
        if stopped := to_suspend.pop(module.rpartition(".")[2], None):
            stopped.set_result(psutil.Process(child.pid))
            stopped.result().suspend()
        return child

    monkeypatch.setattr(ChildProcess, "spawn", spawn_and_suspend)
    return lambda module: to_suspend.setdefault(module, asyncio.Future())


def needing(module, entry):
    """An entry whose load starts a process of `module`. A model on disk needs no fetch process."""
    return entry if module == "model_process" else ModelEntry(path=entry.path.with_name("no.gguf"))


async def use(pool, name):
    async with pool.lease(name, lambda: None) as worker:
        return worker


async def until_draining(model):
    while model.state is not State.DRAINING:
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("module", ["fetch_process", "model_process"])
def test_a_suspended_process_is_killed_and_other_loads_continue(run, tiny, suspend_next, module):
    async def scenario(pool):
        stopped = suspend_next(module)
        stuck = asyncio.create_task(use(pool, "a"))
        process = await stopped
        assert await use(pool, "b")
        with pytest.raises(ModelError, match="was stopped for 2 s"):
            await stuck
        assert is_gone(process)

    run(scenario, {"a": needing(module, tiny), "b": tiny}, hang_seconds=2)


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        ("fetch_process", CantFetch, "made no progress for"),
        ("model_process", ModelError, "took over"),
    ],
)
def test_a_load_has_a_deadline(run, tiny, suspend_next, module, error, message):
    async def scenario(pool):
        if module == "model_process":
            # The header is read under the default deadline, which a busy machine can meet.
            pool.models["a"].fetched = await inspect_model(tiny.path, tiny, Settings())
        stopped = suspend_next(module)
        with pytest.raises(error, match=f"{message} 1.5 s; .* raise load_seconds"):
            await use(pool, "a")
        assert is_gone(stopped.result())

    run(scenario, {"a": needing(module, tiny)}, load_seconds=1.5)


def test_a_request_for_another_task_loads_nothing_and_evicts_nothing(run, tiny):
    async def scenario(pool):
        a = LocalTarget("a", pool, Settings())
        await use(pool, "b")
        for _ in range(2):  # The second time, the header is known.
            with pytest.raises(BadRequest, match="a makes no embeddings, and only chats"):
                await a.ask(Embed(("Hi",)), ())
        assert pool.models["a"].loads == 0 and pool.models["b"].loaded
        asked = a.ask(Embed(("Hi",)), ()), a.ask(Tokenize("Hi"), ())
        refused, answered = await asyncio.gather(*asked, return_exceptions=True)
        assert isinstance(refused, BadRequest) and answered.value

    run(scenario, {"a": tiny, "b": tiny}, max_loaded=1)


def test_an_embedder_is_not_loaded_for_a_chat_but_is_to_tokenize(run):
    async def scenario(pool):
        target = LocalTarget("a", pool, Settings())
        with pytest.raises(BadRequest, match="a can't chat"):
            await anext(target.chat(ChatRequest((Message("user", "Hi"),)), None))
        assert pool.models["a"].loads == 0
        assert (await target.ask(Tokenize("Hi"), ())).value

    run(scenario, {"a": ModelEntry(path=models.gguf(models.MINILM))})


def test_a_slow_download_outlasts_the_deadline_while_it_progresses(run, tiny, on_hub, monkeypatch):
    def trickle(writer, data):
        for start in range(0, len(data), 2**14):
            write(writer, data[start : start + 2**14])
            time.sleep(0.15 if start else 0)

    write = socketserver._SocketWriter.write
    monkeypatch.setattr(socketserver._SocketWriter, "write", trickle)
    assert tiny.path.stat().st_size / 2**14 * 0.15 > 5

    async def scenario(pool):
        path = await pool.models["a"].downloads.fetch("weights")
        assert path.read_bytes() == tiny.path.read_bytes()

    run(scenario, {"a": on_hub}, load_seconds=2)


def test_a_load_and_a_busy_model_divide_the_cores(run, tiny, suspend_next, monkeypatch, capfd):
    send, shares = ChildProcess.send, []

    def spy(child, message):
        if isinstance(message, ThreadShare):
            shares.append((child.pid, message.parts))
        send(child, message)

    monkeypatch.setattr(ChildProcess, "send", spy)

    async def scenario(pool):
        async with pool.lease("a", None):
            busy, _ = shares[-1]
            capfd.readouterr()
            await pool.start_loading(pool.models["b"])  # Without a lease, this only inspects.
            stopped = suspend_next("model_process")
            loading = asyncio.create_task(use(pool, "b"))
            process = await stopped
            assert dict(shares)[busy] == 2
            process.resume()
            await loading
            assert dict(shares)[busy] == 1
        # llama.cpp logs each change of a context's threads.
        assert "2" in re.findall(r"n_threads = (\d+)", capfd.readouterr().err.split("Loaded b")[0])

    run(scenario, {"a": tiny, "b": tiny}, n_threads=4, log_level="debug", n_gpu_layers=0)


def test_quantising_and_repacking_use_only_their_share_of_the_cores(load, monkeypatch, tmp_path):
    threads = []
    llama_quantize, select = binding().llama_model_quantize, kernels.select

    def spy_quantize(source, target, params):
        threads.append(params._obj.nthread)
        return llama_quantize(source, target, params)

    def spy_select(options, count, draft):
        threads.append(count)
        return select(options, count, draft)

    monkeypatch.setattr(binding(), "llama_model_quantize", spy_quantize)
    monkeypatch.setattr(kernels, "select", spy_select)
    monkeypatch.setattr(machine, "usable_cores", lambda: 3)
    monkeypatch.setattr(machine, "thread_share", ThreadShare(3))
    size = random_models.Size(width=256, ffn=512, head=64)
    quantize(
        random_models.tiny("qwen3", tmp_path / "f32.gguf", size), tmp_path / "q.gguf", "Q4_K_M"
    )
    assert load(tmp_path / "q.gguf", n_gpu_layers=0).threads == 3
    assert len(threads) > 1 and set(threads) == {1}


def test_a_replaced_gguf_is_inspected_again_when_it_is_next_loaded(run, tiny, tmp_path):
    async def scenario(pool):
        worker = await use(pool, "a")
        before = pool.models["a"].fetched
        await worker.close(Unavailable("unloaded"))
        worker = await use(pool, "a")
        assert pool.models["a"].fetched is before
        deeper = random_models.tiny("qwen3", tmp_path / "new.gguf", random_models.Size(layers=8))
        deeper.replace(tiny.path)
        await worker.close(Unavailable("unloaded"))
        await use(pool, "a")
        assert (len(before.info.layers), len(pool.models["a"].fetched.info.layers)) == (5, 9)

    run(scenario, {"a": tiny})


def test_a_gguf_that_is_replaced_while_its_load_waits_is_inspected_again(run, tiny, tmp_path):
    other = ModelEntry(path=random_models.tiny("qwen3", tmp_path / "other.gguf"))

    async def scenario(pool):
        async with pool.lease("other", None):
            waiting = asyncio.create_task(use(pool, "a"))
            await until_draining(pool.models["other"])
            random_models.tiny("qwen3", tiny.path, random_models.Size(layers=8))
        await waiting
        assert len(pool.models["a"].fetched.info.layers) == 9

    run(scenario, {"a": tiny, "other": other}, max_loaded=1)


@pytest.fixture
def states(monkeypatch):
    """The names of the states that each model has entered, in lower case."""
    enter, entered = LocalModel.enter, defaultdict(list)

    def spy(model, state):
        if state is not model.state:
            entered[model.name].append(state.name.lower())
        enter(model, state)

    monkeypatch.setattr(LocalModel, "enter", spy)
    return entered


@pytest.fixture
def on_hub(hub, tiny, monkeypatch, tmp_path):
    hub.repositories = {"own/m": {"m.gguf": tiny.path.read_bytes()}}
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_HOME": tmp_path}
    for name, value in (variables | {"HF_HUB_OFFLINE": 0, "HF_TOKEN": ""}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path / "hub")
    return ModelEntry(repo="own/m", file="m.gguf")


def test_a_missing_gguf_is_fetched_and_a_damaged_one_is_repaired(run, on_hub, hub, states):
    async def scenario(pool):
        await pool.start_loading(model := pool.models["a"])
        model.fetched.path.write_text("damaged")
        assert await use(pool, "a")
        fetch = ["inspecting", "fetching", "inspecting", "waiting_for_memory"]
        assert states["a"] == [*fetch, "unloaded", *fetch, "starting", "loaded"]
        assert hub.downloads == ["m.gguf", "m.gguf"]

    run(scenario, {"a": on_hub})


def test_a_pull_fails_if_the_model_could_never_load(run, on_hub):
    async def scenario(pool):
        with pytest.raises(TooLarge, match=r"a is unavailable: .* tokens of context"):
            [progress async for progress in pool.models["a"].pull()]
        assert pool.models["a"].reported_state == "failed"

    run(scenario, {"a": on_hub.model_copy(update={"n_ctx": 10**11})})


def test_a_request_for_a_draining_model_loads_it_again_in_its_turn(run, tiny, states):
    async def use_until_draining(pool, name):
        """A shorter request might end before the next load looks for a model to drain."""
        async with pool.lease(name, None):
            await until_draining(pool.models[name])

    async def scenario(pool):
        async with pool.lease("a", None):
            other = asyncio.create_task(use_until_draining(pool, "b"))
            await until_draining(pool.models["a"])
            again = asyncio.create_task(use(pool, "a"))
            await asyncio.sleep(0.02)
        await asyncio.gather(other, again)
        load = ["waiting_for_memory", "starting", "loaded"]
        assert states["a"] == ["inspecting", *load, "draining", *load]
        assert states["b"] == ["inspecting", *load, "draining", "unloaded"]

    run(scenario, {"a": tiny, "b": tiny}, max_loaded=1)


def test_a_dead_process_leaves_its_model_unloaded_until_the_next_request(run, tiny):
    async def scenario(pool):
        worker, model = await use(pool, "a"), pool.models["a"]
        psutil.Process(worker._child.pid).kill()
        while worker.alive:
            await asyncio.sleep(0.02)
        assert (model.state, model.worker, model.restarts) == (State.UNLOADED, None, 0)
        await use(pool, "a")
        assert (model.state, model.loads, model.restarts) == (State.LOADED, 2, 1)

    run(scenario, {"a": tiny})


def test_a_load_waits_until_an_unloaded_models_process_has_exited(run, tiny):
    async def scenario(pool):
        process = psutil.Process((await use(pool, "a"))._child.pid)
        process.suspend()  # It is killed when it has failed to exit for some seconds.
        unloading = asyncio.create_task(pool.unload("a"))
        await use(pool, "b")
        assert is_gone(process)
        await unloading

    run(scenario, {"a": tiny, "b": tiny})


def test_a_reply_that_goes_unread_is_cancelled_in_its_process(run, tiny, monkeypatch):
    send, sent = ChildProcess.send, []
    monkeypatch.setattr(
        ChildProcess, "send", lambda child, item: sent.append(item) or send(child, item)
    )
    monkeypatch.setattr("simonlm.worker.output_queue.MAX_UNREAD_BYTES", 1000)

    async def scenario(pool):
        worker = await use(pool, "a")
        events = worker.chat(
            ChatRequest((Message("user", "Hi"),), max_tokens=4000, ignore_eos=True)
        )
        await anext(events)
        while worker.jobs:
            await asyncio.sleep(0.02)
        assert Cancel(0) in sent
        with pytest.raises(Unavailable, match="went unread"):
            [event async for event in events]

    run(scenario, {"a": tiny}, n_threads=1)


def test_low_priority_work_pauses_while_another_model_has_an_ordinary_request(run, tiny):
    async def reply(worker, **fields):
        request = ChatRequest((Message("user", "Hi"),), max_tokens=2, **fields)
        return [event async for event in worker.chat(request)]

    async def scenario(pool):
        other, embedder = await use(pool, "other"), await use(pool, "embedder")
        async with pool.lease("chat", None) as worker:
            low = [reply(other, priority=LOW), embedder.ask(Embed(("a",), priority=LOW))]
            paused = list(map(asyncio.create_task, low))
            for _ in range(20):
                await reply(worker)
            assert not any(task.done() for task in paused)
            assert pool.models["chat"].worker._shares._share == ThreadShare()
        await asyncio.gather(*paused)

    embedder = ModelEntry(path=models.gguf(models.MINILM))
    run(scenario, {"chat": tiny, "other": tiny, "embedder": embedder}, max_loaded=3)


def test_a_batch_neither_unloads_nor_holds_up_a_model_that_people_use(run, tiny, monkeypatch):
    async def load_for_batch(pool):
        async with pool.lease("other", lambda: None, priority=LOW) as worker:
            return worker

    async def scenario(pool):
        worker = await use(pool, "chat")
        with pytest.raises(Overloaded, match="in use"):
            await load_for_batch(pool)
        monkeypatch.setattr(local_model, "IN_USE_SECONDS", 0)
        async with pool.lease("chat", None) as same:
            with pytest.raises(Overloaded, match="in use"):
                await load_for_batch(pool)
            assert same is worker and pool.models["chat"].state is State.LOADED
        other = await load_for_batch(pool)
        assert not pool.models["chat"].loaded

        (process := psutil.Process(other._child.pid)).suspend()  # The request stays unstarted.
        waiting = asyncio.create_task(other.ask(Tokenize("a", priority=LOW)))
        chat = asyncio.create_task(use(pool, "chat"))
        with pytest.raises(Overloaded, match="leaves other no room"):
            await waiting
        with suppress(psutil.NoSuchProcess):
            process.resume()
        assert await chat

    run(scenario, {"chat": tiny, "other": tiny}, max_loaded=1)

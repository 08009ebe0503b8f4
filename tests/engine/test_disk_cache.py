"""What goes to disk and what comes back, over a scripted context."""

import asyncio
import os
import shutil
import stat
import threading
import time

import pytest

from simonlm.engine import erasure_log, prefix_folder
from simonlm.engine.disk_cache import PrefixFiles
from simonlm.engine.engine import Engine
from simonlm.engine.erasure_log import EVERYTHING, ErasureLog
from simonlm.engine.memory_plan import EngineConfig
from simonlm.errors import ConfigError
from simonlm.request import Retention
from simonlm.service import cache_erasure
from simonlm.settings import Settings
from tests.support.jobs import Results, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot
from tests.support.server import wait_until

DAY = 24 * 3600


@pytest.fixture
def start(tmp_path):
    def new_engine(identity="model", limit=10**6, cells=4096, per_token=0.01):
        context = ScriptedContext(lambda tokens: one_hot(1), cells)
        prefix_files = PrefixFiles(tmp_path, limit, "name", identity)
        engine = Engine(
            context,
            ByteVocabulary(),
            EngineConfig(cells, cells, cells, 2),
            prefix_files=prefix_files,
            erasures=ErasureLog(tmp_path, "name"),
        )
        engine.costs.prefill_token_seconds, engine.costs.record = per_token, lambda *_: None
        return engine

    return new_engine


@pytest.fixture
def files(tmp_path):
    return lambda: sorted((tmp_path / "prefixes").glob("*"))


def cached(engine, prompt, **fields):
    count = run(engine, job(0, prompt, 2, **fields)).all_stats[0].cached
    engine.close()
    return count


def test_a_prefix_outlives_its_engine_up_to_where_a_prompt_differs(start, files):
    assert cached(start(), [7] * 300) == 0
    assert cached(start(), [7] * 200 + [8] * 50) == 200
    (file,) = files()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (file, file.parent)] == [0o600, 0o700]


def test_nothing_is_shared_across_salts_or_identities(start, files):
    cached(start(), [7] * 300, salt="secret")
    assert b"secret" not in files()[0].read_bytes()
    assert cached(start(), [7] * 300) == cached(start("other"), [7] * 300, salt="secret") == 0
    assert cached(start(), [7] * 300, salt="secret") == 299


def test_an_idle_engine_saves_its_long_prefixes(start, files):
    run(engine := start(), job(0, [7] * 300), job(1, [8] * 300), job(2, [9] * 20))
    while engine.has_unsaved_prefixes:
        engine.save_next_prefix()
    wait_until(lambda: [file.suffix for file in files()] == [".kv"] * 2, 10)


def test_an_evicted_prefix_is_saved_first(start):
    engine = start(cells=512)
    run(engine, job(0, [7] * 400), job(1, [8] * 400))
    engine.close()
    assert cached(engine, [7] * 400) == 399


def test_prefixes_that_are_evicted_together_are_all_saved(start, monkeypatch):
    write = PrefixFiles.write
    monkeypatch.setattr(PrefixFiles, "write", lambda *given: time.sleep(0.05) or write(*given))
    engine = start(cells=512)
    for number, length in enumerate([200, 200, 500]):
        run(engine, job(number, [number] * length))
    engine.close()
    assert [cached(start(), [number] * 200) for number in (0, 1)] == [199, 199]


def test_an_eviction_saves_a_gain_that_is_too_small_for_an_idle_save(start):
    cached(start(), [7] * 2000)
    run(engine := start(), job(0, [7] * 2200))
    while engine.has_unsaved_prefixes:
        engine.save_next_prefix()
    run(engine, job(1, [8] * 4000))
    engine.close()
    assert cached(start(), [7] * 2200) == 2199


def test_a_longer_prefix_replaces_the_one_it_began_with(start, files):
    for length in (300, 320, 600):
        cached(start(), [7] * length)
    assert len(files()) == 1 and cached(start(), [7] * 600) == 599


def test_past_the_cap_the_least_recently_used_files_are_evicted(start, files):
    for token in (1, 2, 1, 3):
        cached(start(limit=2500), [token] * 300)
    assert len(files()) == 2
    assert [cached(start(), [token] * 300) for token in (1, 3, 2)] == [299, 299, 0]


def test_a_machine_that_prefills_faster_than_it_reads_leaves_the_disk_alone(start, files):
    cached(start(), [7] * 300)
    assert (
        cached(start(per_token=1e-12), [7] * 300) == cached(start(per_token=1e-12), [8] * 300) == 0
    )
    assert len(files()) == 1


@pytest.mark.parametrize("at", [0, 9, 13, 40, 700, -1])
@pytest.mark.parametrize("cut", [False, True])
def test_a_damaged_file_is_a_miss_and_is_replaced(start, files, at, cut):
    cached(start(), [7] * 300)
    (file,) = files()
    data = bytearray(file.read_bytes())
    data[at] ^= 0x55
    file.write_bytes(data[:at] if cut else data)
    assert cached(start(), [7] * 300) == 0
    assert cached(start(), [7] * 300) == 299


def test_a_folder_that_cannot_be_written_is_only_a_warning(start, tmp_path, caplog):
    (tmp_path / "prefixes").write_text("a file in the way")
    assert cached(start(), [7] * 300) == 0
    assert "was not saved" in caplog.text


def test_a_reply_goes_on_while_another_prefix_is_read_from_disk(start, monkeypatch):
    cached(start(), [7] * 300)
    read, may_read = PrefixFiles.read, threading.Event()
    monkeypatch.setattr(PrefixFiles, "read", lambda *given: may_read.wait(30) and read(*given))
    engine, results = start(), Results()
    engine.submit(job(0, [7] * 300))
    engine.submit(job(1, [8] * 10))
    for _ in range(8):
        results.add(engine.step())
    assert list(results.all_stats) == [1]
    may_read.set()
    assert run(engine, results=results).all_stats[0].cached == 299


@pytest.mark.parametrize(("streaming", "saved"), [(False, 1), (True, 0)])
def test_an_eviction_does_not_pause_a_stream_for_a_large_copy(start, files, streaming, saved):
    engine = start(cells=512, limit=10**10)
    run(engine, job(0, [7] * 400))
    if streaming:
        engine.submit(job(1, [9], 20))
        engine.step()
    engine._context.state_size = lambda slot: 10**9
    run(engine, job(2, [8] * 120))
    engine._disk_cache._writing.result()
    assert len(files()) == saved


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def test_an_evicted_prefix_is_not_saved_if_it_is_unstored_or_erased(start, files, tmp_path):
    engine = start(cells=512)
    run(engine, job(0, [7] * 400, retention=Retention("memory")))
    run(engine, job(1, [8] * 400, retention=Retention(tags=frozenset("a"))))
    engine.submit(job(2, [9] * 400, retention=Retention("memory")))
    prefix_folder.erase(tmp_path, erasure_log.tag_keys("a"))  # The engine hasn't seen this yet.
    run(engine)
    engine.close()
    assert not files()


@pytest.mark.parametrize("step", ["refresh", "forbids"])
def test_an_erasure_stops_a_write_in_flight(files, tmp_path, monkeypatch, step):
    original = getattr(ErasureLog, step)

    def then_erase(*given):
        result = original(*given)
        prefix_folder.erase(tmp_path, {EVERYTHING})
        return result

    monkeypatch.setattr(ErasureLog, step, then_erase)
    prefix_files = PrefixFiles(tmp_path, 10**6, "name", "model")
    assert not prefix_files.write("", Retention(), [7], 1, bytearray(9), {}) and not files()


def test_an_engine_follows_a_log_that_is_damaged_or_made_anew(start, tmp_path):
    def cut_a_line_short():
        with erasure_log.log_files(tmp_path)[0].open("a") as log:
            log.write('{"at": 1')

    engine = start()
    for mishap in (lambda: None, lambda: shutil.rmtree(tmp_path / "erasures"), cut_a_line_short):
        run(engine, job(0, [7] * 300))
        mishap()
        prefix_folder.erase(tmp_path, {EVERYTHING})
        engine.drop_erased()
        assert engine.kv_cache.used == 0


def test_an_erasure_takes_another_versions_files_but_none_of_the_users(start, files, tmp_path):
    cached(start(), [7] * 300)
    (old,) = files()
    old.write_bytes(old.read_bytes().replace(prefix_folder.MAGIC, b"SimonKV1"))
    (mine := old.with_name("layout.kv")).touch()
    prefix_folder.erase(tmp_path, erasure_log.tag_keys("a"))
    assert files() == [mine]


def test_an_erasure_that_engines_cannot_learn_of_is_an_error(start, files, tmp_path):
    (tmp_path / "erasures").write_text("a file in the way")
    assert prefix_folder.erase(tmp_path, {EVERYTHING}) == 0  # No engine has saved anything here.
    cached(start(), [7] * 300)
    with pytest.raises(ConfigError, match="can't erase the cached prompts"):
        prefix_folder.erase(tmp_path, {EVERYTHING})
    assert not files()


@pytest.mark.parametrize(
    ("prompt", "renewed"), [([7] * 300 + [9] * 20, True), ([7] * 250 + [9] * 20, False)]
)
def test_only_a_use_of_its_whole_prompt_delays_a_files_expiry(start, files, prompt, renewed):
    cached(start(), [7] * 300)
    age(files()[0], 6)
    assert cached(start(), prompt) >= 250
    assert (files()[0].stat().st_mtime > time.time() - DAY) == renewed


def test_an_expired_prefix_is_neither_restored_nor_saved_from_memory(start, files, monkeypatch):
    cached(start(), [7] * 300)
    age(files()[0], 7.01)
    engine, later = start(), time.time() + 7.01 * DAY
    assert run(engine, job(0, [7] * 300)).all_stats[0].cached == 0
    monkeypatch.setattr(time, "time", lambda: later)
    engine.close()
    assert not files() and engine.kv_cache.used == 0


def test_a_server_expires_files_while_nothing_is_written(start, files, tmp_path, monkeypatch):
    async def expire_one_by_one():
        task = asyncio.create_task(cache_erasure.expire_periodically(Settings(cache_dir=tmp_path)))
        for path in files()[:2]:
            age(path, 7.01)
            await asyncio.to_thread(wait_until, lambda path=path: not path.exists(), 10)
        task.cancel()

    for token in (1, 2, 3):
        cached(start(), [token] * 300)
    age(files()[2], 6.99)
    monkeypatch.setattr(cache_erasure, "EXPIRY_CHECK_SECONDS", 0.01)
    asyncio.run(expire_one_by_one())
    assert len(files()) == 1

"""Counting cores and memory, on fake /proc and /sys trees."""

import sys
from types import SimpleNamespace

import pytest

from simonlm.engine.machine import free_memory, usable_cores
from simonlm.service.memory_budget import Reservation, fits
from simonlm.settings import Settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups")
CPUS = "sys/devices/system/cpu"
GB = 10**9


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_threads_are_the_physical_cores_within_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    pairs = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n // 2}" for n in range(16)}
    write(tmp_path, pairs | files)
    assert usable_cores(tmp_path) == cores


def test_free_memory_respects_a_containers_limit(tmp_path):
    limits = {"sys/fs/cgroup/memory.max": "5000", "sys/fs/cgroup/memory.stat": "anon 1000\nfile 9"}
    write(tmp_path, {"proc/self/cgroup": "0::/"} | limits)
    assert free_memory(tmp_path) == 4000


@pytest.fixture
def busy_mac(monkeypatch):
    """Of its 16 GB, 2 are wired and 1 holds compressed pages."""
    memory = SimpleNamespace(total=16 * GB, available=5 * GB, active=8 * GB)
    monkeypatch.setattr("simonlm.engine.machine.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("simonlm.engine.machine._memory_limits", lambda _: [])
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)


def test_a_macs_free_memory_includes_what_it_can_drop_or_compress(busy_mac):
    assert free_memory() == 13 * GB


def test_a_macs_models_share_metals_working_set_unless_a_limit_is_set(busy_mac):
    loaded = [Reservation(6 * GB, vram_fraction=0, private_bytes=GB)]
    assert fits(4 * GB, 0, loaded, Settings()) and not fits(5 * GB, 0, loaded, Settings())
    assert fits(5 * GB, 0, loaded, Settings(max_memory_bytes="12GB"))


@pytest.mark.parametrize(
    ("allowed", "cores"), [(range(20), 6), ({0, 1, 2, 15}, 2), (range(12, 16), 4)]
)
def test_intels_efficiency_cores_get_threads_only_if_there_are_no_others(
    tmp_path, monkeypatch, allowed, cores
):
    """A Core i7-12700H has six cores of two threads each, then eight efficiency cores."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    siblings = [f"{n // 2 * 2}-{n // 2 * 2 + 1}" if n < 12 else f"{n}" for n in range(20)]
    files = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(siblings)}
    write(tmp_path, files | {"sys/devices/cpu_core/cpus": "0-11\n"})
    assert usable_cores(tmp_path) == cores

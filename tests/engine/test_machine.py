import os
import platform
import subprocess
import sys

import pytest

from simonlm.engine.machine import free_memory, usable_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and .so files")
CPUS = "sys/devices/system/cpu"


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


def test_cuda_libraries_in_wheels_are_found_by_the_linker_without_importing_torch(tmp_path):
    def library(path, source, *needs):
        path.parent.mkdir(parents=True, exist_ok=True)
        build = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
        subprocess.run([*build, "-xnone", *needs], input=source.encode(), check=True)
        return path

    runtime = library(tmp_path / "nvidia/cuda_runtime/lib/libcudart.so.99", "int a(){return 1;}")
    light = library(tmp_path / "nvidia/cu99/lib/libcublasLt.so.99", "int b(){return 2;}")
    blas = library(tmp_path / "torch/lib/libcublas.so.99", "int b(); int c(){return b();}", light)
    source = "int a(); int c(); int sum(){return a() + c();}"
    backend = library(tmp_path / "backend.so", source, runtime, blas)
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    use = f"import ctypes; print(ctypes.CDLL('{backend}').sum())"
    load = "from simonlm.engine.llama.library import binding; binding()"

    def python(code):
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert "cannot open shared object" in python(use).stderr
    assert python(f"{load}; {use}").stdout == "3\n"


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


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="libgomp")
@pytest.mark.parametrize(("given", "used"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7")])
def test_openmp_threads_spin_briefly_unless_the_operator_says_otherwise(given, used):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    load = "from simonlm.engine.llama.library import binding; binding()"
    environment = others | given | {"OMP_DISPLAY_ENV": "verbose"}
    shown = subprocess.run([sys.executable, "-c", load], env=environment, capture_output=True)
    assert f"GOMP_SPINCOUNT = '{used}'" in shown.stderr.decode()

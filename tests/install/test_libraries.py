"""Choosing, downloading and checking llama.cpp, against a loopback stand-in for the releases."""

import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from scripts.install import ROOT, InstallError, hardware, libraries, prebuilt
from scripts.install.libraries import Candidate
from simonlm.engine.llama import pin
from simonlm.engine.llama.library import binding

PYTHON = Path(sys.executable)
LIBCUDA = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER")); return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = device ? atoi(getenv("CAPABILITY")) : 86;
    *value = attribute == 75 ? capability / 10 : capability % 10;
    return 0;
}
"""
"""A driver with two GPUs, of which the first has machine code in the CUDA archive."""


def compile_library(source, path):
    build = ["c++", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(build, input=source.encode(), check=True)
    return path


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    return compile_library(LIBCUDA, tmp_path_factory.mktemp("driver") / "libcuda.so.1")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes this look like a machine with the given system, programs and variables."""

    def become(system="linux", cpu="x86_64", programs=(), **variables):
        for name in programs:
            (tmp_path / name).write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4'")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in ("BACKEND", "CMAKE_ARGS", "FROM_SOURCE"):
            monkeypatch.setenv(name, variables.get(name, ""))
        monkeypatch.setattr(sys, "platform", system)
        monkeypatch.setattr(platform, "machine", lambda: cpu)
        monkeypatch.setattr(hardware, "backends", partial(hardware.backends, tmp_path / "sys"))

    return become


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Serves this environment's libraries in an archive that is laid out like a release's."""
    name = prebuilt.ARCHIVES.get((sys.platform, platform.machine(), "cpu")) or pytest.skip()
    archive = tmp_path / pin.RELEASE / f"llama-{pin.RELEASE}-bin-{name}.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        tar.add(Path(binding().llama_cpp._lib._name).parent, f"llama-{pin.RELEASE}")
        for unwanted in ("llama-server", "libllama-common.so"):
            tar.add(__file__, f"llama-{pin.RELEASE}/{unwanted}")
    monkeypatch.setitem(pin.RELEASE_SHA256, name, hashlib.sha256(archive.read_bytes()).hexdigest())
    monkeypatch.setattr(prebuilt, "LIBRARIES", tmp_path / "libraries")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("LLAMA_RELEASES_URL", f"http://127.0.0.1:{server.server_port}/")
        yield archive
        server.shutdown()


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ({}, "cpu cpu-source"),
        ({"programs": ["nvcc"]}, "cpu cpu-source"),
        ({"programs": ["nvidia-smi"]}, "cuda cuda-source vulkan vulkan-source cpu cpu-source"),
        ({"system": "darwin", "cpu": "arm64"}, "metal metal-source cpu cpu-source"),
        ({"system": "darwin"}, "cpu cpu-source"),
        ({"programs": ["nvidia-smi"], "BACKEND": "CPU"}, "cpu cpu-source"),
        ({"BACKEND": "cuda"}, "cuda cuda-source"),
        ({"programs": ["nvidia-smi"], "CMAKE_ARGS": "-DA=1"}, "cuda-source cpu-source"),
        ({"FROM_SOURCE": "1"}, "cpu-source"),
    ],
)
def test_the_candidates_suit_the_machine_and_the_variables(machine, description, expected):
    machine(**description)
    found = [c.backend + ("" if c.prebuilt else "-source") for c in libraries.candidates()]
    assert found == expected.split()


@pytest.mark.parametrize(
    ("slot", "vendor", "vram", "first"),
    [
        ("0000:00:02.0", "0x8086", None, "cpu"),
        ("0000:03:00.0", "0x8086", None, "vulkan"),
        ("0000:c4:00.0", "0x1002", 2**29, "cpu"),
        ("0000:03:00.0", "0x1002", 2**33, "vulkan"),
        ("0000:00:01.0", "0x1af4", None, "cpu"),
    ],
)
def test_only_a_discrete_gpu_gets_vulkan(machine, tmp_path, slot, vendor, vram, first):
    machine()
    (device := tmp_path / slot).mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    if vram:
        (device / "mem_info_vram_total").write_text(f"{vram}\n")
    (node := tmp_path / "sys/class/drm/renderD128").mkdir(parents=True)
    (node / "device").symlink_to(device)
    assert libraries.candidates()[0].backend == first


def test_a_release_gives_its_libraries_alone_and_they_run_a_model(release, capsys, tmp_path):
    candidate = Candidate("cpu", prebuilt=True)
    folder = libraries.first_working([candidate], lambda c: prebuilt.download(c.backend), PYTHON)
    assert "has run a test model" in capsys.readouterr().out
    libraries.copy(folder, tmp_path / "lib")
    names = {path.name.partition(".")[0] for path in (tmp_path / "lib").iterdir()}
    assert {"libllama", "libmtmd", "libggml"} <= names
    assert not names & {"llama-server", "libllama-common"}
    release.unlink()
    assert prebuilt.download("cpu") == folder


def test_a_changed_or_missing_archive_is_refused_and_leaves_nothing(release, tmp_path):
    release.write_bytes(release.read_bytes()[:-1])
    with pytest.raises(InstallError, match="not the pinned one"):
        prebuilt.download("cpu")
    release.unlink()
    with pytest.raises(InstallError, match=r"download failed .*404"):
        prebuilt.download("cpu")
    assert not list((tmp_path / "libraries").iterdir())


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="needs .so files")
def test_each_failure_is_explained_and_the_next_candidate_is_tried(release, tmp_path, capsys):
    working = prebuilt.download("cpu")
    trap = "__attribute__((constructor)) void f() { __builtin_trap(); }"
    broken, crashing = (shutil.copytree(working, tmp_path / name) for name in ("a", "b"))
    (broken / "libllama.so").write_text("not a library")
    compile_library(trap, crashing / "libllama.so")
    folders = {
        Candidate("cuda", True): broken,
        Candidate("cuda", False): crashing,
        Candidate("cpu", True): working,
    }
    assert libraries.first_working(list(folders), folders.get, PYTHON) == working
    lines = capsys.readouterr().out.splitlines()[-4:]
    assert "prebuilt llama.cpp for CUDA: llama.cpp can't be loaded" in lines[0]
    assert "source build of llama.cpp for CUDA: it crashed" in lines[1]
    assert "Using the prebuilt llama.cpp for the CPU" in lines[2] and "tries it again" in lines[3]
    with pytest.raises(InstallError, match=r"no llama\.cpp works here"):
        libraries.first_working([Candidate("cuda", True)], folders.get, PYTHON)


@pytest.mark.heavy
def test_a_crash_shows_what_llama_cpp_logged_before_it(tmp_path, monkeypatch, capsys):
    """CUDA's backend logs an error's cause, and then aborts with only the words "CUDA error"."""
    (tmp_path / "sitecustomize.py").write_text(
        "from simonlm.engine.llama import devices, library\n"
        "def crash():\n"
        "    ggml = library.binding().llama_cpp._lib\n"
        "    ggml.ggml_log_internal(library.GGML_LOG_ERROR, b'unsupported toolchain')\n"
        "    ggml.ggml_abort(b'ggml-cuda.cu', 119, b'CUDA error')\n"
        "devices.gpus = crash\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    folder = Path(binding().llama_cpp._lib._name).parent
    with pytest.raises(InstallError):
        libraries.first_working([Candidate("cuda", True)], lambda _: folder, PYTHON)
    cause, abort, verdict = capsys.readouterr().out.splitlines()[-3:]
    assert "unsupported toolchain" in cause and "CUDA error" in abort and "crashed" in verdict


@pytest.mark.parametrize(
    ("capability", "driver", "outcome"),
    [
        (75, 12020, r"capability 7\.5.*CUDA 12\.8.* is for 12\.2.*driver 570"),
        (80, 12040, "driver 570"),
        (90, 12060, "driver 570"),
        (86, 11080, "driver 525"),
        (37, 12080, "too old"),
        (89, 12020, "download failed .*404"),
        (90, 12080, "download failed .*404"),
        (75, 13000, "download failed .*404"),
    ],
)
def test_the_cuda_archive_is_requested_only_if_the_driver_can_run_it(
    machine, libcuda, hub, tmp_path, monkeypatch, capability, driver, outcome
):
    machine()
    hub.repositories = {"": 404}
    monkeypatch.setattr(hardware, "LIBCUDA", str(libcuda))
    monkeypatch.setattr(prebuilt, "LIBRARIES", tmp_path / "libraries")
    monkeypatch.setenv("LLAMA_RELEASES_URL", hub.url)
    monkeypatch.setenv("CAPABILITY", str(capability))
    monkeypatch.setenv("DRIVER", str(driver))
    with pytest.raises(InstallError, match=outcome):
        prebuilt.download("cuda")
    assert hub.requests == ("404" in outcome)


def test_the_cuda_archives_architectures_are_those_of_the_pinned_source(archive):
    cmake = (archive / "ggml/src/ggml-cuda/CMakeLists.txt").read_text()
    toolkit = "{}.{}".format(*prebuilt.DRIVER_FOR_PTX[0])
    assert toolkit in prebuilt.ARCHIVES["linux", "x86_64", "cuda"]
    # The file lists the architectures in the order of the toolkits that brought them.
    listed, _ = cmake.split('VERSION_GREATER_EQUAL "12.9"')
    code = re.sub("#.*", "", listed)
    real, virtual = (
        {divmod(int(number), 10) for number in re.findall(rf"(\d+)a?-{kind}", code)}
        for kind in ("real", "virtual")
    )
    assert (real, min(virtual)) == (prebuilt.CUDA_MACHINE_CODE, prebuilt.OLDEST_PTX)


@pytest.mark.parametrize(
    ("version", "advice"), [((3, 10), "uv python install"), ((3, 12), "install python3.12-venv")]
)
def test_a_venv_package_is_advised_only_for_a_python_that_is_new_enough(tmp_path, version, advice):
    pretend = f"import sys; sys.version_info = {version}; sys.modules['ensurepip'] = None"
    (python := tmp_path / "python3").write_text(f'#!/bin/sh\n{PYTHON} -S -c "{pretend}; $2"')
    python.chmod(0o755)
    command = ["/bin/sh", ROOT / "scripts/find-python.sh", python]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert advice in error and ("apt" in error) == (version > (3, 10))


def test_a_new_enough_python_is_found_beside_an_old_one(tmp_path):
    (tmp_path / "python3").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "python3").chmod(0o755)
    (tmp_path / "python3.13").symlink_to(PYTHON.resolve())

    def find(*named):
        command = ["/bin/sh", ROOT / "scripts/find-python.sh", *named]
        return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    assert find("").stdout == f"{tmp_path / 'python3.13'}\n"
    assert find("python3").returncode == 1 and "Python 3.11 or newer" in find("python3").stderr


def test_the_pin_is_named_in_one_file_and_has_a_hash_for_each_archive():
    assert pin.RELEASE_SHA256.keys() == set(prebuilt.ARCHIVES.values())
    assert pin.REQUIREMENT in (ROOT / "constraints.txt").read_text().splitlines()
    folders = ("simonlm", "scripts", "kernels", "deploy")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.*")]
    for file in files:
        if file.suffix in (".py", ".sh", ".txt", ".h"):
            text = file.read_text()
            assert not any(n in text for n in (pin.BINDING_VERSION, pin.COMMIT, pin.RELEASE)), file


def test_the_installer_starts_with_only_the_standard_library():
    command = [PYTHON, "-S", "-m", "scripts.install", "--help"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)

"""Building the kernels, and attaching them to other builds of llama.cpp."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernels import build
from scripts import upstream
from scripts.install import ROOT
from simonlm.engine.llama import kernels, pin
from simonlm.engine.llama.library import binding

HERE = Path(__file__).parent

pytestmark = pytest.mark.usefixtures("our_kernels")


def run_comparisons(library, **environment):
    """Run the tests that compare our kernels with ggml's in a new process, on another library."""
    code = (
        "import pathlib, sys, pytest; from simonlm.engine.llama import kernels; "
        "kernels.LIBRARY = pathlib.Path(sys.argv[1]); sys.exit(pytest.main(sys.argv[2:]))"
    )
    tests = [path for path in sorted(HERE.glob("test_*.py")) if not path.samefile(__file__)]
    done = subprocess.run(
        [sys.executable, "-c", code, library, "-qsx", "-p", "no:cacheprovider", *tests],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, (done.stdout + done.stderr)[-4000:]


def test_our_declarations_agree_with_the_pinned_headers(archive, tmp_path):
    folders = [archive / "ggml" / part for part in ("include", "src", "src/ggml-cpu")]
    includes = [f"-I{folder}" for folder in (build.SOURCES, *folders)]
    program = tmp_path / "check"
    subprocess.run(["c++", "-std=c++17", "-O1", *includes, HERE / "abi_check.cpp", "-o", program])
    assert subprocess.run([program]).returncode == 0
    assert binding().__version__ == pin.BINDING_VERSION
    assert kernels.LIBRARY.samefile(ROOT / build.IN_PACKAGE)


@pytest.mark.parametrize("compiler", ["missing-compiler", "false"])
def test_a_failed_build_is_a_warning_and_leaves_no_old_library(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    (old := tmp_path / "old.so").touch()
    assert "ggml's slower ones will be used" in build.try_build(old)
    assert not old.exists()


@pytest.mark.heavy
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_each_compiler_builds_working_kernels_with_no_warning(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    build.build(tmp_path / "kernels.so", compiler, ["-Werror"])
    run_comparisons(tmp_path / "kernels.so")


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_the_comparisons_pass_under_address_sanitizer(tmp_path):
    # Checking the scopes of the unrolled loops' variables would treble the build's time.
    flags = ["-fsanitize=address", "-fno-sanitize-address-use-after-scope", "-O1", "-w"]
    build.build(tmp_path / "kernels.so", "g++", flags)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_comparisons(
        tmp_path / "kernels.so", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0"
    )


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's libraries")
def test_the_kernels_attach_to_a_cpu_backend_that_is_loaded_at_run_time(
    our_kernels, tmp_path, serve, smollm2
):
    folder = tmp_path / "lib"
    shutil.copytree(upstream.dynamic_backends(), folder)
    for library in Path(binding().llama_cpp._lib._name).parent.glob("libllama.so*"):
        shutil.copy(library, folder)
    server = serve(smollm2, LLAMA_CPP_LIB_PATH=folder).ready()
    assert "Paris" in server.text("What is the capital of France?", temperature=0)
    assert f"{our_kernels.instruction_sets[0]} kernels" in server.log

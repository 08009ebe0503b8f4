"""What happens as llama.cpp's shared library is loaded."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs .so files")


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


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="libgomp")
@pytest.mark.parametrize(("given", "used"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7")])
def test_openmp_threads_spin_briefly_unless_the_operator_says_otherwise(given, used):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    load = "from simonlm.engine.llama.library import binding; binding()"
    environment = others | given | {"OMP_DISPLAY_ENV": "verbose"}
    shown = subprocess.run([sys.executable, "-c", load], env=environment, capture_output=True)
    assert f"GOMP_SPINCOUNT = '{used}'" in shown.stderr.decode()

"""Compile the CPU kernels into one shared library. Needs only the standard library.

Run it by hand to rebuild the library in this checkout. CXX and CXXFLAGS are honoured.
"""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
IN_PACKAGE = "simonlm/engine/llama/libsimonlm-kernels.so"
# Contraction is off so that only the fused multiply-adds in the source are fused.
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off"]
WARNINGS = ["-Wall", "-Wextra"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
# The linker keeps its first copy of a shared inline function, so the oldest instructions go first.
INSTRUCTION_SETS = [AVX2, [*AVX2, "-mavxvnni"], AVX512, [*AVX512, "-DZEN4"]]
VECTOR_SOURCES = "matmul.cpp", "attention.cpp", "recurrent.cpp"
"""These are compiled once for each instruction set."""


class BuildError(Exception):
    pass


def try_build(library: Path) -> str | None:
    """Build the library, if this machine could use it. If that fails, return a warning."""
    library.parent.mkdir(parents=True, exist_ok=True)
    library.unlink(missing_ok=True)  # A running server keeps the file that it has mapped.
    if platform.machine() != "x86_64":
        return None
    try:
        build(library)
    except BuildError as error:
        return f"{error}\nThe CPU kernels were not built, so ggml's slower ones will be used."
    return None


def build(library: Path, compiler: str | None = None, flags: Sequence[str] = ()) -> None:
    command = [
        *shlex.split(compiler or os.environ.get("CXX") or "c++"),
        *FLAGS,
        *WARNINGS,
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        *flags,
    ]
    units = [("plugin.cpp", []), ("fusion.cpp", []), ("repack.cpp", AVX2), ("rows.cpp", AVX2)]
    units += [(name, isa) for isa in INSTRUCTION_SETS for name in VECTOR_SOURCES]
    with tempfile.TemporaryDirectory() as scratch:
        objects = [Path(scratch, f"{number}.o") for number in range(len(units))]
        compilations = [
            [*command, *isa, "-c", SOURCES / name, "-o", output]
            for (name, isa), output in zip(units, objects, strict=True)
        ]
        with ThreadPoolExecutor(os.cpu_count()) as jobs:
            list(jobs.map(_run, compilations))
        _run([*command, "-shared", *objects, "-ldl", "-o", library])


def _run(command: Sequence[str | Path]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"can't run the C++ compiler: {error}") from None
    if done.returncode:
        raise BuildError(done.stderr[-4000:])
    sys.stderr.write(done.stderr)


if __name__ == "__main__":
    sys.exit(try_build(SOURCES.parent / IN_PACKAGE))

"""The tests of `make test-gpu`, on stand-in devices."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.heavy
@pytest.mark.parametrize("file", (ROOT / "tests" / "gpu_tests.txt").read_text().split())
def test_a_file_of_gpu_tests_passes_with_its_models_offloaded(file, tmp_path):
    options = ["-q", "-p", "tests.offload.stand_in_gpu", "--basetemp", tmp_path / "tests"]
    # Two tests run with both 8 and 200 seeds. On a stand-in, the 200 would take minutes.
    options += ["-k", "not 200_seeds"]
    subprocess.run([sys.executable, "-m", "pytest", *options, file], cwd=ROOT, check=True)

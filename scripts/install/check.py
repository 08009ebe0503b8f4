"""Run a tiny model on the libraries at LLAMA_CPP_LIB_PATH. Unlike its neighbours, this needs .venv.

With `--gpu` there must be a GPU, and with `--discrete` one that has its own memory.
`--verbose` sends llama.cpp's log to stderr. Only that log has the cause of a CUDA error.
The last line of the output names the device or, if the exit status isn't 0, the problem.
"""

import logging
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from scripts import random_models
from scripts.install.libraries import INTEGRATED_GPU
from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama import devices
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.model import Model
from simonlm.engine.options import EngineOptions
from simonlm.errors import ModelError, SimonError

SIZE = random_models.Size(layers=2, width=128, ffn=128, head=64)
PROMPT = list(range(3, 19))
TOLERANCE = 0.1
"""The logits have a standard deviation of about 1, and a GPU may compute them in F16."""


def check(needs_gpu: bool, needs_discrete: bool) -> str:
    gpus = devices.gpus()
    if needs_gpu and not gpus:
        raise ModelError(devices.why_no_gpu())
    if needs_discrete and all(gpu.shares_ram for gpu in gpus):
        raise ModelError(INTEGRATED_GPU)
    with tempfile.TemporaryDirectory() as scratch:
        path = random_models.tiny("llama", Path(scratch, "tiny.gguf"), SIZE)
        expected = _logits(path, gpu_layers=0, batch=1)
        found = _logits(path, gpu_layers=-1 if gpus else 0, batch=len(PROMPT))
    if not (expected.std() > TOLERANCE and np.allclose(found, expected, atol=TOLERANCE)):
        raise ModelError("a test model gave wrong results")
    return " and ".join(gpu.name for gpu in gpus) or "the CPU"


def _logits(path: Path, gpu_layers: int, batch: int) -> np.ndarray:
    options = EngineOptions(n_ctx=256, n_gpu_layers=gpu_layers, backend_sampling=False)
    with closing(Model(plan_load(path, options))) as model:
        for start in range(0, len(PROMPT), batch):
            (row,) = model.context.decode([SequenceInput(0, start, PROMPT[start:][:batch], 1)])
        return np.array(row)


if __name__ == "__main__":
    if "--verbose" in sys.argv:
        logging.basicConfig(level=logging.DEBUG, format="%(message)s")
    try:
        print(check("--gpu" in sys.argv, "--discrete" in sys.argv))
    except SimonError as error:
        print(error)
        sys.exit(1)

"""Quantising a GGUF with llama.cpp."""

import ctypes
import os
import threading
from pathlib import Path

from simonlm.engine import machine
from simonlm.engine.llama.library import binding, last_error
from simonlm.errors import ModelError

# The quantisations that need no importance matrix, and their approximate bits per weight.
QUANTS = {
    "Q2_K": 3.5,
    "Q3_K_S": 3.9,
    "Q3_K_M": 4.3,
    "Q3_K_L": 4.6,
    "IQ4_XS": 4.7,
    "IQ4_NL": 4.9,
    "Q4_0": 4.9,
    "Q4_1": 5.3,
    "Q4_K_S": 5.0,
    "Q4_K_M": 5.3,
    "Q5_0": 5.8,
    "Q5_1": 6.2,
    "Q5_K_S": 5.8,
    "Q5_K_M": 6.0,
    "Q6_K": 6.8,
    "Q8_0": 8.6,
    "F16": 16.0,
}


def quantize(source: Path, target: Path, quant: str) -> None:
    llama = binding()
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.nthread = machine.thread_share.of(machine.usable_cores())
    arguments = os.fsencode(source), os.fsencode(target), ctypes.byref(params)
    status: list[int] = []
    # Quantising takes minutes, and Python can't handle Ctrl-C while the main thread is inside C.
    thread = threading.Thread(
        target=lambda: status.append(llama.llama_model_quantize(*arguments)), daemon=True
    )
    thread.start()
    thread.join()
    if status != [0]:
        raise ModelError(
            f"quantising to {quant} failed ({last_error()}); check that the disk isn't full"
        )

"""Our CPU kernels against ggml's, in this process: the cost of a step, and perplexity."""

import math
import time
from pathlib import Path
from statistics import median

import numpy as np

from bench import limits
from bench.race import print_table
from scripts import upstream
from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.model import Model
from simonlm.engine.options import EngineOptions
from simonlm.engine.sampling import log_softmax

STEP_TARGETS = {1: None, 2: None, 4: 1.4, 8: 2.2, 16: None, 32: None}
"""For each size of step, the most that it may cost in steps of one token."""
STEP_DEPTH = 64
PERPLEXITY_TARGET = 0.001
PERPLEXITY_TEXTS = [
    "docs/build.md",
    "tools/server/README.md",
    "docs/autoparser.md",
    "docs/speculative.md",
]
"""Files of the pinned llama.cpp source, which never change."""
WINDOW_TOKENS = 512


def steps(path: Path, rounds: int) -> None:
    """Every token gets logits, as when a draft is verified."""
    model = Model(plan_load(path, EngineOptions()))
    tokens = _text_tokens(model)
    model.context.decode([SequenceInput(0, 0, tokens[:STEP_DEPTH], 1)])
    times: dict[int, list[float]] = {size: [] for size in STEP_TARGETS}
    memory_limits = []
    for _ in range(10 * rounds):
        memory_limits.append(limits.decode_ms(path, STEP_DEPTH))
        for size, taken in times.items():
            began = time.perf_counter()
            model.context.decode([SequenceInput(0, STEP_DEPTH, tokens[:size], size)])
            taken.append(1000 * (time.perf_counter() - began))
            model.context.rewind(0, STEP_DEPTH)
    model.close()
    rows = []
    for size, target in STEP_TARGETS.items():
        ratio = median(times[size]) / median(times[1])
        verdict = f"{target:g}" + ("" if ratio <= target else ", missed") if target else ""
        rows.append([str(size), f"{median(times[size]):.1f}", f"{ratio:.2f}", verdict])
    print_table(["Tokens", "ms", "In steps of one", "Target"], rows)
    print(f"\n{model.placement}. Memory allows {median(memory_limits):.1f} ms.\n")


def perplexity(path: Path, windows: int) -> None:
    """Both kernels round their inputs to 8 bits, so single tokens differ by chance."""
    ours, stock = (_losses(path, windows, tune_kernels=on) for on in (True, False))
    change = math.expm1((ours - stock).mean())
    error = (ours - stock).std() / math.sqrt(len(ours))
    verdict = f"{PERPLEXITY_TARGET:.1%}" + ("" if abs(change) <= PERPLEXITY_TARGET else ", missed")
    figures = [f"{math.exp(losses.mean()):.4f}" for losses in (ours, stock)]
    print_table(
        ["Tokens", "Ours", "ggml's", "Change", "Standard error", "Target"],
        [[str(len(ours)), *figures, f"{change:+.3%}", f"{error:.3%}", verdict]],
    )


def _losses(path: Path, windows: int, tune_kernels: bool) -> np.ndarray:
    model = Model(plan_load(path, EngineOptions(tune_kernels=tune_kernels)))
    tokens, step, losses = _text_tokens(model), model.context.max_outputs, []
    windows = min(windows, (len(tokens) - 1) // WINDOW_TOKENS)
    for first in range(0, windows * WINDOW_TOKENS, WINDOW_TOKENS):
        model.context.rewind(0, 0)
        for position in range(0, WINDOW_TOKENS, step):
            *given, last = tokens[first + position : first + position + step + 1]
            rows = model.context.decode([SequenceInput(0, position, given, step)])
            for row, following in zip(rows, [*given[1:], last], strict=True):
                losses.append(-log_softmax(row)[following])
    model.close()
    return np.array(losses, np.float64)


def _text_tokens(model: Model) -> list[int]:
    text = "".join((upstream.source() / name).read_text() for name in PERPLEXITY_TEXTS)
    return model.vocabulary.encode(text)

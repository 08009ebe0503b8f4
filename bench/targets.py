"""The models and workloads on which we aim to beat every other CPU engine, and by how much."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench import shortcuts
from scripts import models, random_models


@dataclass(frozen=True)
class Target:
    name: str
    model: Callable[[], Path]
    workload: str
    speedup: float
    """Over the fastest of the llama-servers and the other engines."""
    draft: Callable[[], Path | None] = lambda: None


SMOLLM3 = partial(models.gguf, models.SMOLLM3)
DRAFT = partial(models.gguf, models.SMOLLM2)
MIXTURE = partial(models.gguf, models.GRANITE_MOE)
IQ4_XS = partial(models.gguf, models.GRANITE.model_copy(update={"quant": "IQ4_XS"}))
TARGETS = {
    "prose": Target("SmolLM3-3B, prose", SMOLLM3, "prose", 1.15),
    "draft": Target("SmolLM3-3B, prose with its draft", SMOLLM3, "prose", 2, DRAFT),
    "deep": Target("2,000 tokens deep, among other prompts", SMOLLM3, "deep-among-others", 1.15),
    "mixture": Target("Granite's mixture, prose", MIXTURE, "prose", 1.15),
    "mxfp4": Target("Granite's mixture in MXFP4, prefill", models.granite_mxfp4, "prefill", 1.4),
    "iq4-xs": Target("Granite 350M in IQ4_XS, prefill", IQ4_XS, "prefill", 1.5),
    "hybrid": Target("A random hybrid, prefill", random_models.random_qwen35, "prefill", 1),
    "day": Target("An assistant's day, with the draft", SMOLLM3, "day", 3.4, DRAFT),
}


def run(names: Sequence[str], rounds: int, flags: str, others: Mapping[str, str]) -> None:
    for target in (TARGETS[name] for name in names):
        workload = replace(
            shortcuts.WORKLOADS[target.workload],
            name=target.name,
            target=target.speedup,
            over_others=target.speedup,
        )
        shortcuts.race_all(target.model(), flags, others, [workload], rounds, draft=target.draft())

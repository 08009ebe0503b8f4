"""`make bench`: races SimonLM against llama-server. docs/reference/performance.md says how."""

import argparse
from pathlib import Path

from bench import (
    accuracy,
    batch,
    chart,
    drafts,
    fit,
    host,
    kernels,
    mask,
    mtp,
    parity,
    pdf,
    products,
    retrieval,
    routing,
    shortcuts,
    small,
    startup,
    streams,
    targets,
    transcription,
    vision,
    voice,
)
from scripts import models, random_models
from simonlm import logs
from simonlm.catalogue.entries import ModelEntry
from simonlm.engine.machine import usable_cores


def with_draft(entry: ModelEntry) -> tuple[Path, Path]:
    return models.gguf(entry), models.gguf(models.SMOLLM2)


def with_speech(entry: ModelEntry) -> tuple[Path, Path, Path]:
    return models.gguf(entry), models.gguf(models.PARAKEET), models.gguf(models.PIPER)


def as_slice(text: str) -> slice:
    return slice(*(int(part) if part else None for part in text.split(":")))


TRANSCRIBERS = {
    "parakeet": models.PARAKEET,
    "whisper-small": models.WHISPER_SMALL,
    "whisper-tiny": models.WHISPER_TINY,
}
SUITES = {
    "accuracy": lambda _: accuracy.run([models.SMOLLM2_MEDIUM, models.GRANITE]),
    "forms": lambda _: accuracy.run_forms([models.SMOLLM2_MEDIUM, models.GRANITE, models.SMOLLM3]),
    "parity-135m": lambda rounds: parity.run(models.gguf(models.SMOLLM2), 2 * rounds, 128),
    "parity-3b": lambda rounds: parity.run(models.gguf(models.SMOLLM3), rounds, 48),
    "mask": lambda rounds: mask.run(models.gguf(models.SMOLLM3), rounds),
    "products": products.run,
    "steps": lambda rounds: kernels.steps(models.gguf(models.SMOLLM3), rounds),
    "perplexity-135m": lambda rounds: kernels.perplexity(models.gguf(models.SMOLLM2), 32 * rounds),
    "perplexity": lambda rounds: kernels.perplexity(models.gguf(models.SMOLLM3), 8 * rounds),
    "perplexity-mixture": lambda rounds: kernels.perplexity(
        models.gguf(models.GRANITE_MOE), 8 * rounds
    ),
    "perplexity-mxfp4": lambda rounds: kernels.perplexity(models.granite_mxfp4(), 8 * rounds),
    "targets": lambda rounds: targets.run(
        arguments.target or list(targets.TARGETS), rounds, flags, others
    ),
    "small-135m": lambda rounds: small.run(models.gguf(models.SMOLLM2), 1, rounds, flags),
    "small-0.6b": lambda rounds: small.run(random_models.random_qwen3(), 1.3, rounds, flags),
    "retrieval": lambda rounds: retrieval.run(
        models.gguf(models.MINILM), models.gguf(models.MS_MARCO), rounds
    ),
    "word-errors": lambda _: transcription.accuracy(transcribers, arguments.clips),
    "transcription": lambda rounds: transcription.speed(transcribers, rounds),
    "voice-360m": lambda rounds: voice.run(*with_speech(models.SMOLLM2_MEDIUM), 1, 2 * rounds + 1),
    "voice-3b": lambda rounds: voice.run(*with_speech(models.SMOLLM3), 2, 2 * rounds + 1),
    "pdf": pdf.run,
    "fit": fit.run,
    "mtp": mtp.run,
    "vision": lambda rounds: vision.run(models.gguf(models.SMOLVLM_F16), rounds),
    "routing": lambda rounds: routing.run(
        *map(models.gguf, (models.SMOLLM2, models.SMOLLM3, models.MULTILINGUAL_MINILM)), rounds
    ),
    "draft": lambda rounds: drafts.prose(*with_draft(models.SMOLLM3), rounds),
    "draft-1.7b": lambda rounds: drafts.same_draft(*with_draft(models.SMOLLM2_LARGE), rounds),
    "draft-useless": lambda rounds: drafts.useless(
        models.gguf(models.SMOLLM3), random_models.random_qwen3(), rounds
    ),
    "start-135m": lambda rounds: startup.run(models.gguf(models.SMOLLM2), 1, 3 * rounds),
    "start-3b": lambda rounds: startup.run(models.gguf(models.SMOLLM3), 0, rounds),
    "shortcuts": lambda rounds: shortcuts.run(
        models.gguf(models.SMOLLM3), rounds, rows, flags, others
    ),
    "mixed": lambda rounds: shortcuts.run_mixed(models.gguf(models.SMOLLM3), rounds, flags, others),
    "batch": lambda _: batch.run(models.gguf(models.SMOLLM2), arguments.prompts, flags),
    "host": lambda rounds: host.run(rounds, flags),
    "streams": lambda rounds: streams.run(random_models.random_qwen3(), rounds, arguments.gpu),
}

parser = argparse.ArgumentParser(prog="make bench ARGS=")
parser.add_argument(
    "suites", nargs="*", help=f"among {', '.join(SUITES)}; by default all but streams"
)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--row", action="append", choices=shortcuts.WORKLOADS, help="of shortcuts")
parser.add_argument("--target", action="append", choices=targets.TARGETS, help="of targets")
parser.add_argument("--prompts", type=int, default=10_000, help="of batch")
parser.add_argument(
    "--transcriber", action="append", choices=TRANSCRIBERS, help="of word-errors and transcription"
)
parser.add_argument("--clips", type=as_slice, default=":", help="of word-errors: a slice, as 1::8")
parser.add_argument("--gpu", action="store_true", help="run streams, on the GPU")
parser.add_argument("--ours", default="", metavar="FLAGS", help="more flags for SimonLM")
parser.add_argument(
    "--other",
    action="append",
    nargs=2,
    default=[],
    metavar=("NAME", "COMMAND"),
    help="also race a llama-server-compatible program, given as its path and any flags",
)
arguments = parser.parse_args()
flags, others = arguments.ours, dict(arguments.other)
rows = arguments.row or list(shortcuts.WORKLOADS)
transcribers = [TRANSCRIBERS[name] for name in arguments.transcriber or TRANSCRIBERS]
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()}; choose among {', '.join(SUITES)}")
default_suites = ["streams"] if arguments.gpu else [name for name in SUITES if name != "streams"]
logs.configure("info")
results = {}
for name in arguments.suites or default_suites:
    print(f"## {name}, {usable_cores()} threads\n", flush=True)
    results[name] = SUITES[name](arguments.rounds)
if "shortcuts" in results and "mixed" in results and not arguments.row and not flags:
    chart.PATH.write_text(chart.draw(results["shortcuts"] | results["mixed"]))
    print(f"\nThe chart is in {chart.PATH}.")

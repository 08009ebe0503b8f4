"""`make bench`: races SimonLM against llama-server. docs/performance.md describes the method."""

import argparse

from bench import chart, mask, parity, shortcuts, streams
from scripts import models, random_models
from simonlm import logs
from simonlm.engine.machine import usable_cores

SUITES = {
    "parity-135m": lambda rounds: parity.run(models.gguf(models.SMOLLM2), 2 * rounds, 128),
    "parity-3b": lambda rounds: parity.run(models.gguf(models.SMOLLM3), rounds, 48),
    "mask": lambda rounds: mask.run(models.gguf(models.SMOLLM3), rounds),
    "shortcuts": lambda rounds: shortcuts.run(models.gguf(models.SMOLLM3), rounds, rows),
    "mixed": lambda rounds: shortcuts.run_mixed(models.gguf(models.SMOLLM3), rounds),
    "streams": lambda rounds: streams.run(random_models.random_qwen3(), rounds, arguments.gpu),
}

parser = argparse.ArgumentParser(prog="make bench ARGS=")
parser.add_argument(
    "suites", nargs="*", help=f"among {', '.join(SUITES)}; by default all but streams"
)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--row", action="append", choices=shortcuts.WORKLOADS, help="of shortcuts")
parser.add_argument("--gpu", action="store_true", help="run streams, on an NVIDIA GPU")
arguments = parser.parse_args()
rows = arguments.row or list(shortcuts.WORKLOADS)
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()}; choose among {', '.join(SUITES)}")
default_suites = ["streams"] if arguments.gpu else [name for name in SUITES if name != "streams"]
logs.configure("info")
results = {}
for name in arguments.suites or default_suites:
    print(f"## {name}, {usable_cores()} threads\n", flush=True)
    results[name] = SUITES[name](arguments.rounds)
if "shortcuts" in results and "mixed" in results and not arguments.row:
    chart.PATH.write_text(chart.draw(results["shortcuts"] | results["mixed"]))
    print(f"\nThe chart is in {chart.PATH}.")

import argparse

from bench import parity
from scripts import models
from simonlm import logs
from simonlm.engine.machine import usable_cores

SUITES = {
    "parity-135m": lambda rounds: parity.run(models.gguf(models.SMOLLM2), 3 * rounds, 128),
    "parity-3b": lambda rounds: parity.run(models.gguf(models.SMOLLM3), rounds, 48),
}

parser = argparse.ArgumentParser(prog="make bench ARGS=")
parser.add_argument("suites", nargs="*", help=f"among {', '.join(SUITES)}; by default all")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()}; choose among {', '.join(SUITES)}")
logs.configure("info")
for name in arguments.suites or SUITES:
    print(f"## {name}, {usable_cores()} threads\n", flush=True)
    SUITES[name](arguments.rounds)

"""Interleaved runs, their medians, and the table that reports them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from bench.servers import Server


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    target: float
    measure: Callable[[Server, int], float]
    """One figure, given the round's number. Each round has other prompts."""
    repeats: int = 1
    """More rounds, for one that is short and noisy."""

    def speedup(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.unit == "tok/s" else theirs / ours


def race(servers: Sequence[Server], workloads: Sequence[Workload], rounds: int) -> None:
    """Ours is the first server. Each row compares it with the best of the others in that row."""
    rows = []
    for workload in workloads:
        figures: dict[str, list[float]] = {server.name: [] for server in servers}
        for number in range(rounds * workload.repeats):
            turn = number % len(servers)  # Each goes first as often as the others.
            for server in [*servers[turn:], *servers[:turn]]:
                figures[server.name].append(workload.measure(server, number))
                server.settle()
        for name, values in figures.items():
            print(f"  {workload.name}, {name}: {' '.join(f'{v:.4g}' for v in values)}", flush=True)
        ours, *theirs = medians = [median(values) for values in figures.values()]
        ratio = min(workload.speedup(ours, figure) for figure in theirs)
        verdict = f"{workload.target:g}×" + ("" if ratio >= workload.target else ", missed")
        cells = [f"{figure:.3g}" for figure in medians]
        rows.append([f"{workload.name} ({workload.unit})", *cells, f"{ratio:.2f}×", verdict])
    head = ["Workload", *(server.name for server in servers), "Ours to the best", "Target"]
    print("", *(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]), sep="\n")

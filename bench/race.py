"""Interleaved runs, their medians, and the table that reports them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from bench.servers import Server

DROP_OUT_RATIO = 2.5
"""A peer this many times slower than the fastest of its kind skips the workload's later rounds."""


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    target: float
    measure: Callable[[Server, int], float]
    """Measures a server once. The round's number selects the prompts."""
    repeats: int = 1
    """Multiplies the rounds of a workload that is short and noisy."""
    over_defaults: float | None = None
    """A second target speedup, over `servers[1]` of a race: llama-server with default flags."""
    over_others: float = 1
    """The target speedup over the fastest of the other engines, if any are raced."""
    limit: Callable[[Server], float] | None = None
    """Measures the best figure that this machine allows."""

    def speedup(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.unit == "tok/s" else theirs / ours

    def row(self, ours: float, *theirs: float) -> list[str]:
        ratios = [self.speedup(ours, figure) for figure in theirs]
        ratio, verdict = f"{min(ratios):.2f}×", _verdict(min(ratios), self.target)
        if self.over_defaults:
            ratio += f" ({ratios[0]:.2f}× its defaults)"
            verdict += f" ({_verdict(ratios[0], self.over_defaults)})"
        figures = [_rounded(figure) for figure in (ours, *theirs)]
        return [f"{self.name} ({self.unit})", *figures, ratio, verdict]

    def other_cells(self, ours: float, *others: float) -> list[str]:
        ratio = min(self.speedup(ours, figure) for figure in others)
        figures = [_rounded(figure) for figure in others]
        return [*figures, f"{ratio:.2f}×", _verdict(ratio, self.over_others)]


def race(
    servers: Sequence[Server],
    workloads: Sequence[Workload],
    rounds: int,
    others: Sequence[Server] = (),
) -> dict[str, float]:
    """Print a table, and return each workload's speedup of `servers[0]` over the fastest peer.

    The rest of `servers` are the peers. `others` are other engines, which are compared apart.
    """
    us, *peers = servers
    head = ["Workload", *(server.name for server in servers), "Ours to the best", "Target"]
    if others:
        head += [*(server.name for server in others), "Ours to the best other", "Target"]
    rows, speedups = [], {}
    for workload in workloads:
        figures, limits = _measure(workload, us, [peers, others], rounds * workload.repeats)
        ours, *theirs = (median(figures[server]) for server in servers)
        row = workload.row(ours, *theirs)
        if others:
            row += workload.other_cells(ours, *(median(figures[server]) for server in others))
        rows.append([*row, f"{median(limits):.3g}" if any(limits) else ""])
        speedups[workload.name] = min(workload.speedup(ours, figure) for figure in theirs)
    print_table([*head, "This machine's limit"], rows)
    return speedups


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]]
    print("", *lines, sep="\n", flush=True)


def _measure(
    workload: Workload, us: Server, kinds: Sequence[Sequence[Server]], rounds: int
) -> tuple[dict[Server, list[float]], list[float]]:
    """Return each server's figures, and the machine's limit as measured just after ours."""
    racing = [us, *(server for kind in kinds for server in kind)]
    figures: dict[Server, list[float]] = {server: [] for server in racing}
    limits = []
    for number in range(rounds):
        turn = number % len(racing)  # The servers take turns at going first.
        for server in [*racing[turn:], *racing[:turn]]:
            figures[server].append(workload.measure(server, number))
            server.settle()
            if server is us and workload.limit:
                limits.append(workload.limit(us))
        kinds = [_contenders(kind, workload, figures) for kind in kinds]
        racing = [us, *(server for kind in kinds for server in kind)]
    for server, values in figures.items():
        print(f"  {workload.name}, {server.name}:", *(_rounded(v, 4) for v in values), flush=True)
    return figures, limits


def _rounded(figure: float, digits: int = 3) -> str:
    return f"{figure:,.0f}" if figure >= 1000 else f"{figure:.{digits}g}"


def _verdict(ratio: float, target: float) -> str:
    return f"{target:g}×" + ("" if ratio >= target else ", missed")


def _contenders(
    peers: Sequence[Server], workload: Workload, figures: dict[Server, list[float]]
) -> list[Server]:
    medians = {peer: median(figures[peer]) for peer in peers}
    return [
        peer
        for peer, own in medians.items()
        if all(workload.speedup(other, own) < DROP_OUT_RATIO for other in medians.values())
    ]

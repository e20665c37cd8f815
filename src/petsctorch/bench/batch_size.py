"""Time per block against batch size and layout, and the cost of a call at any block size.

`python -m petsctorch.bench.batch_size FILE.png` also draws the first table.
"""

import sys
from functools import partial
from typing import Any

from petsctorch.bench._dense import contest, on_threads
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn

_PLOTTED = ("solve_triangular", "inverse", "bmm, matrix")
_SWEPT = (*_PLOTTED, "bmm, vector", "lu_factor", "lu_solve", "cholesky", "cholesky_solve")
_LAYOUTS = {
    "by rows": lambda a: a,
    "by columns": lambda a: a.mT.contiguous().mT,
    "batch last": lambda a: a.permute(1, 2, 0).contiguous().permute(2, 0, 1),
}


def run(quick: bool) -> list[Table]:
    with on_threads(1):
        return [_layouts(quick), _block_sizes(quick)]


def _layouts(quick: bool) -> Table:
    rows = []
    for name in _PLOTTED:
        for count in (1, 64) if quick else (4**power for power in range(10)):
            match = contest(name, count, 5)
            rivals = {"torch": match.rivals()["torch"]}
            for layout, arrange in _LAYOUTS.items():
                rivals[layout] = partial(match.ours, *map(arrange, match.tensors))
            seconds = time_in_turn(rivals, rounds=5, calls=max(1, min(50, 4096 // count)))
            times = {rival: time / count * 1e9 for rival, time in seconds.items()}
            rows.append({"kernel": name, "blocks": count, **times})
    return Table(
        "Nanoseconds per 5 by 5 block, against batch size and layout",
        "float64, 1 thread. Torch has its blocks by rows; the other columns are petsctorch's.",
        rows,
    )


def _block_sizes(quick: bool) -> Table:
    rows = []
    for name in _SWEPT:
        for n in (40,) if quick else (3, 8, 16, 24, 32, 48, 128):
            row: dict[str, Any] = {"kernel": name, "n": n}
            single = time_in_turn(contest(name, 1, n).rivals(), rounds=5, calls=20)
            row["extra_µs_for_one_block"] = (single["ours"] - single["torch"]) * 1e6
            for mebibytes in (1,) if quick else (1, 16):
                seconds = time_in_turn(contest(name, (mebibytes << 17) // n**2, n).rivals())
                row[f"torch_µs_on_{mebibytes}_MiB"] = seconds["torch"] * 1e6
                row[f"speedup_on_{mebibytes}_MiB"] = seconds["torch"] / seconds["ours"]
            rows.append(row)
    return Table(
        "Every block size, beside torch", "float64, 1 thread, a new result each call.", rows
    )


def plot(table: Table, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(_PLOTTED), sharey=True)
    for panel, name in zip(panels, _PLOTTED, strict=True):
        rows = [row for row in table.rows if row["kernel"] == name]
        counts = [row["blocks"] for row in rows]
        panel.loglog(counts, [row["torch"] for row in rows], "k--", label="torch, by rows")
        for layout in _LAYOUTS:
            panel.loglog(counts, [row[layout] for row in rows], ".-", label=f"petsctorch, {layout}")
        panel.set(title=f"{name}, n = 5", xlabel="blocks in the batch")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("nanoseconds per block")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    with on_threads(1):
        plot(_layouts(quick=False), sys.argv[1])

"""The cost of a zero-copy view, beside petsc4py's own unguarded calls."""

import torch
from petsc4py import PETSc

import petsctorch as pt
from petsctorch.bench._refusal import require_real_petsc
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn


def run(quick: bool) -> list[Table]:
    require_real_petsc("petsc4py's own view")
    vec = PETSc.Vec().createSeq(1 << 20)
    tensor = torch.from_numpy(vec.array.copy())

    def view(mode: str) -> None:
        with pt.as_tensor(vec, mode):  # type: ignore[arg-type]
            pass

    seconds = time_in_turn(
        {
            'as_tensor(vec, "r")': lambda: view("r"),
            'as_tensor(vec, "rw")': lambda: view("rw"),
            "torch.from_dlpack(vec)": lambda: torch.from_dlpack(vec),
            "as_vec(tensor)": lambda: pt.as_vec(tensor),
            "Vec().createWithDLPack(tensor)": lambda: PETSc.Vec().createWithDLPack(tensor),
        },
        calls=10 if quick else 2000,
    )
    method = "One rank, 2²⁰ entries. Each view is made and dropped; the median of 9 rounds."
    rows = [{"call": name, "microseconds": 1e6 * each} for name, each in seconds.items()]
    return [Table("Zero-copy views", method, rows)]

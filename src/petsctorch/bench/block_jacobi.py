"""BlockJacobi's apply, set-up and iterations beside PETSc's pbjacobi and vpbjacobi."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from petsc4py import PETSc

from petsctorch.bench._block_systems import (
    as_petsc,
    block_diagonal,
    new_pc,
    solved,
    stiff_blocks,
    with_diffusion,
)
from petsctorch.bench._table import Table
from petsctorch.bench._timing import copy_rate, time_in_turn
from petsctorch.solvers.pc.block_jacobi import BlockJacobi


def _apply_seconds(mat: PETSc.Mat, pcs: dict[str, PETSc.PC]) -> dict[str, float]:
    x, y = mat.createVecRight(), mat.createVecLeft()
    x.setRandom()
    return time_in_turn({name: partial(pc.apply, x, y) for name, pc in pcs.items()}, rounds=11)


def apply_row(size: int, nbytes: int) -> dict[str, Any]:
    count = nbytes // (8 * size**2)
    mat = as_petsc(block_diagonal(stiff_blocks(count, size) + 6 * np.eye(size)), "baij")
    full, adaptive = BlockJacobi(), BlockJacobi(precision="adaptive")
    pcs = {"petsc": "pbjacobi", "full": full, "adaptive": adaptive}
    seconds = _apply_seconds(mat, {name: new_pc(mat, kind) for name, kind in pcs.items()})
    return {
        "block_size": size,
        "pbjacobi_ms": 1e3 * seconds["petsc"],
        "speed-up": seconds["petsc"] / seconds["full"],
        "GB/s": 8 * count * size * (size + 2) / seconds["full"] / 1e9,
        "adaptive_speed-up": seconds["petsc"] / seconds["adaptive"],
        "adaptive_share_of_bytes": adaptive.nbytes / full.nbytes,
    }


def _set_up_again(pc: PETSc.PC, mat: PETSc.Mat) -> None:
    mat.stateIncrease()
    pc.setUp()


def set_up_row(size: int, kind: str, unknowns: int) -> dict[str, Any]:
    side = round((unknowns / size) ** (1 / 3))
    mat = as_petsc(with_diffusion(stiff_blocks(side**3, size), side), kind)
    makers: dict[str, Any] = {
        "petsc": lambda: "pbjacobi",
        "full": BlockJacobi,
        "adaptive": partial(BlockJacobi, precision="adaptive"),
    }
    pcs = {name: new_pc(mat, make()) for name, make in makers.items()}
    seconds = time_in_turn({name: partial(_set_up_again, pc, mat) for name, pc in pcs.items()})
    row = {
        "block_size": size,
        "matrix": kind,
        "pbjacobi_ms": 1e3 * seconds["petsc"],
        "speed-up": seconds["petsc"] / seconds["full"],
        "adaptive_speed-up": seconds["petsc"] / seconds["adaptive"],
    }
    if kind == "aij":
        row["pbjacobi_iterations"] = solved(mat, pcs["petsc"])
        row["adaptive_iterations"] = solved(mat, pcs["adaptive"])
    return row


def variable_row(smallest: int, largest: int, nbytes: int) -> dict[str, Any]:
    choices = np.arange(smallest, largest + 1)
    sizes = np.random.default_rng(0).choice(choices, int(nbytes / 8 / np.mean(choices**2)))
    owner = np.repeat(np.arange(len(sizes)), sizes)
    members = scipy.sparse.csr_array((np.ones(len(owner)), owner, np.arange(len(owner) + 1)))
    entries = (members @ members.T + scipy.sparse.eye_array(len(owner))).tobsr((1, 1))
    mat = as_petsc(entries, "aij")
    mat.setVariableBlockSizes(sizes.astype(PETSc.IntType))
    pcs = {"petsc": new_pc(mat, "vpbjacobi"), "full": new_pc(mat, BlockJacobi())}
    apply = _apply_seconds(mat, pcs)
    again = {name: partial(_set_up_again, pc, mat) for name, pc in pcs.items()}
    set_up = time_in_turn(again, rounds=3)
    return {
        "block_sizes": f"{smallest} to {largest}",
        "vpbjacobi_ms": 1e3 * apply["petsc"],
        "apply_speed-up": apply["petsc"] / apply["full"],
        "set-up_speed-up": set_up["petsc"] / set_up["full"],
    }


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    nbytes, unknowns = (1 << 16, 600) if quick else (1 << 27, 600_000)
    sizes = [5] if quick else range(2, 33)
    return [
        Table(
            "BlockJacobi's apply against pbjacobi",
            f"{nbytes / 2**20:g} MiB of stiff float64 blocks, one thread, through PCApply. GB/s "
            f"counts blocks and both vectors; a copy runs at {copy_rate(nbytes) / 1e9:.1f} GB/s.",
            [apply_row(size, nbytes) for size in sizes],
        ),
        Table(
            "BlockJacobi's set-up against pbjacobi",
            f"About {unknowns} unknowns of stiff reactions with 7-point diffusion, one thread. "
            "Includes reading the blocks from the Mat. Iterations are GMRES's, to 1e-8.",
            [
                set_up_row(size, kind, unknowns)
                for kind in ("aij", "baij")
                for size in sizes
                if size <= 8
            ],
        ),
        Table(
            "Variable block sizes against vpbjacobi",
            f"{nbytes / 2**20:g} MiB of blocks with sizes in random order, AIJ, one thread.",
            [variable_row(*span, nbytes) for span in ([(2, 5)] if quick else [(2, 5), (3, 16)])],
        ),
    ]

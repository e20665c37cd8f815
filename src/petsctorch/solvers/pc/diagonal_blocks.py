"""The diagonal blocks of a Mat: where they lie, and how to read them a chunk at a time."""

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.mat import owned_columns, with_sparse_rows
from petsctorch.bridge.pointers import tensor_at
from petsctorch.bridge.scalars import INDEX, SCALAR
from petsctorch.kernels.block_diagonal import BlockDiagonal, SparseBlocks, kept_blocks
from petsctorch.kernels.block_layout import Group, Reader, block_place, checked_sizes, groups_of
from petsctorch.kernels.narrow import describe_storage
from petsctorch.runtime import libpetsc
from petsctorch.solvers.mat.operator_matrix import operator_of
from petsctorch.solvers.mat.stencil.product import stencil_of
from petsctorch.solvers.pc.base import Breakdown
from petsctorch.solvers.pc.options import Option, positive_integer


def _block_size(value: object) -> int | str:
    if str(value).lower() in ("matrix", "detect"):
        return str(value).lower()
    try:
        return positive_integer(value)
    except ValueError:
        raise ValueError("a positive integer, matrix or detect") from None


BLOCK_OPTIONS = (
    Option(
        "block_size",
        "matrix",
        _block_size,
        "rows of a block; matrix takes the Mat's sizes, variable too; detect reads its pattern",
    ),
    Option("max_block_size", 32, positive_integer, "the most rows that detect puts in one block"),
)


class DiagonalBlocks:
    """Reads this rank's diagonal blocks. Building one is collective; keep none past a set-up.

    `groups` says where the blocks lie, and `read` gives them on the device of `like`.
    `known` is the groups found for the same pattern before, which spares detecting them again.
    """

    def __init__(
        self,
        mat: PETSc.Mat,
        name: str,
        settings: dict[str, Any],
        known: list[Group] | None,
        like: torch.Tensor,
    ) -> None:
        self.like = like
        self._mat, self._size = mat, settings["block_size"]
        self._read: Reader
        stencil, operator = stencil_of(mat), operator_of(mat)
        if isinstance(operator, BlockDiagonal):
            self.groups, self._read = kept_blocks(operator)
            return
        variable = _variable_sizes(mat) if self._size == "matrix" else None
        if stencil and self._size in ("matrix", "detect", stencil.dof) and variable is None:
            stack, self._size = stencil.diagonal_blocks(), stencil.dof
            self._read = lambda _, first, last: stack[first:last]
        else:
            entries = mat.getDiagonalBlock() if stencil else with_sparse_rows(mat, name)
            rows = owned_columns(entries, like.device)
            sparse = SparseBlocks(rows.starts, rows.columns, rows.values)
            self._read = sparse.read

        if self._size == "detect":
            self.groups = known or sparse.detect(settings["max_block_size"])
        elif variable is not None:
            self.groups = groups_of(variable)
        else:
            self.groups = [self._equal_blocks(name)]
        needed = sum(group.blocks * group.size**2 for group in self.groups) * SCALAR.itemsize
        if known is None and needed > psutil.virtual_memory().total:
            raise ValueError(
                f"{name}'s blocks of up to {self.groups[-1].size} rows would take "
                f"{needed / 2**30:.0f} GiB on rank {mat.comm.rank}, more than its node has"
            )

    def _equal_blocks(self, name: str) -> Group:
        size = self._mat.getBlockSize() if self._size == "matrix" else self._size
        rows = self._mat.getLocalSize()[0]
        if rows % size:
            raise ValueError(
                f"{name}'s block size {size} does not divide the {rows} rows of rank "
                f"{self._mat.comm.rank}; give the Mat its block size before its rows are split"
            )
        return Group(size, rows // size)

    def read(self, group: Group, first: int, last: int) -> torch.Tensor:
        """Return (last - first, n, n), good until the next call and only to be read."""
        return self._read(group, first, last).to(self.like.device)

    def breakdown(self, failed: Sequence[int], fault: str) -> Breakdown:
        """Describe the first of this rank's `failed` blocks."""
        first_row = self._mat.getOwnershipRange()[0]
        rows = block_place(self.groups, failed[0])
        number, owner = failed[0], "of"
        if len(self.groups) == 1 and self._size != "detect" and first_row % len(rows) == 0:
            number, owner = number + first_row // len(rows), "on"
        others = f", as are {len(failed) - 1} more there" if len(failed) > 1 else ""
        return Breakdown(
            f"block {number} (rows {first_row + rows[0]} to {first_row + rows[-1]}) "
            f"{owner} rank {self._mat.comm.rank} is {fault}{others}"
        )


def describe_blocks(
    comm: MPI.Intracomm, groups: Sequence[Group], storage: Counter[torch.dtype]
) -> list[str]:
    """Return lines on the blocks of all ranks, and the formats they are kept in. Collective."""
    sizes = comm.allreduce(Counter({group.size: group.blocks for group in groups if group.blocks}))
    if not sizes:
        return ["no blocks"]
    span = f"size {min(sizes)}" if len(sizes) == 1 else f"sizes {min(sizes)} to {max(sizes)}"
    formats = comm.allreduce(Counter({describe_storage(d): n for d, n in storage.items()}))
    shares = ", ".join(f"{count} in {name}" for name, count in sorted(formats.items()))
    return [f"{sizes.total()} blocks of {span}", f"blocks stored: {shares}"]


def _variable_sizes(mat: PETSc.Mat) -> torch.Tensor | None:
    count, sizes_at = libpetsc.PetscInt(), ctypes.c_void_p()
    libpetsc.call("MatGetVariableBlockSizes", mat, ctypes.byref(count), ctypes.byref(sizes_at))
    if not count.value:
        return None
    sizes = tensor_at(sizes_at.value, count.value, INDEX, mat)
    return checked_sizes(sizes[sizes != 0], "the Mat's variable block sizes")

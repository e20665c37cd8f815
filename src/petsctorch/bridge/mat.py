"""View a rank's rows of a sparse Mat as tensors."""

import ctypes
import warnings
from dataclasses import dataclass

import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import HOST, device_of
from petsctorch.bridge.pointers import tensor_at
from petsctorch.bridge.scalars import INDEX, SCALAR
from petsctorch.runtime import libpetsc

_NO_ENTRIES = {"python", "shell", "mffd", "schurcomplement", "composite", "normal", "transpose"}
# Older releases keep 32-bit indices on the GPU whatever PetscInt is.
_KNOWN_GPU_INDICES = torch.int32 == INDEX or PETSc.Sys.getVersion() >= (3, 26)


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows of b×b blocks, in the Mat's own memory; b is 1 for AIJ. Only to be read.

    Good until the Mat's pattern changes or it is destroyed, so never keep one past a set-up.
    """

    starts: torch.Tensor  # (block rows + 1,)
    columns: torch.Tensor  # (blocks,), ascending within a row
    values: torch.Tensor  # (blocks, b, b); BAIJ stores by columns: [k, j, i] is row i, column j

    @property
    def block_size(self) -> int:
        return self.values.shape[1]


def _family(mat: PETSc.Mat) -> str | None:
    kind = mat.getType()
    return next((name for name in ("aij", "baij") if kind[3:].startswith(name)), None)


def with_sparse_rows(mat: PETSc.Mat, reader: str) -> PETSc.Mat:
    """Return `mat` if it is AIJ or BAIJ, and otherwise an AIJ copy, with a warning. Collective.

    `reader` names the caller in messages.
    """
    kind = mat.getType()
    if kind in _NO_ENTRIES:
        raise TypeError(
            f"{reader} reads the matrix's entries, and a Mat of type {kind} has none; "
            "pass an AIJ or BAIJ matrix as the second argument of setOperators"
        )
    if not mat.assembled:
        raise ValueError(f"{reader} needs an assembled matrix; call assemble() on it")
    if _family(mat):
        return mat
    warnings.warn(f"{reader} copies a {kind} matrix to AIJ at each set-up", stacklevel=1)
    copy = mat.convert("aij", PETSc.Mat())
    copy.setBlockSizes(*mat.getBlockSizes())
    return copy


def pattern_stamp(mat: PETSc.Mat) -> tuple[int, int]:
    """Return a value that changes, on all ranks, with the Mat or with its nonzero pattern."""
    state = ctypes.c_int64()
    libpetsc.call("MatGetNonzeroState", mat, ctypes.byref(state))
    return mat.id, state.value


def stored_block_size(mat: PETSc.Mat) -> int:
    """Return the `block_size` that the Mat's SparseRows have, without reading them."""
    return mat.getBlockSize() if _family(mat) == "baij" else 1


def require_blocks_within(mat: PETSc.Mat, rows_in_point: int) -> int:
    """Return `stored_block_size`, unless its blocks would straddle the points of a grid."""
    if rows_in_point % (size := stored_block_size(mat)):
        raise ValueError(f"BAIJ's block size {size} does not divide a point's {rows_in_point} rows")
    return size


def owned_columns(mat: PETSc.Mat, device: torch.device = HOST) -> SparseRows:
    """Return this rank's rows in its own columns, numbered from 0. Shares memory.

    They are on `device` if the Mat keeps them there, and otherwise on the host.
    """
    part = _parts(mat)[0] if _is_parallel(mat) else ctypes.c_void_p(mat.handle)
    return _rows(mat, part, device)


def other_columns(
    mat: PETSc.Mat, device: torch.device = HOST
) -> tuple[SparseRows, torch.Tensor] | None:
    """Return this rank's rows in other ranks' columns, or None for a serial Mat. Shares memory.

    The rows' columns index the second tensor, which holds the global (block) columns, ascending.
    Both lie where those of `owned_columns` do.
    """
    if not _is_parallel(mat):
        return None
    _, part, column_map = _parts(mat)
    rows = _rows(mat, part, device)
    width = libpetsc.PetscInt()
    libpetsc.call("MatGetSize", part, None, ctypes.byref(width))
    global_columns = tensor_at(column_map.value, width.value // rows.block_size, INDEX, mat)
    return rows, global_columns.to(rows.columns.device)


def _is_parallel(mat: PETSc.Mat) -> bool:
    return mat.getType().startswith("mpi")


def _parts(mat: PETSc.Mat) -> list[ctypes.c_void_p]:
    parts = [ctypes.c_void_p() for _ in range(3)]
    getter = "MatMPIBAIJGetSeqBAIJ" if _family(mat) == "baij" else "MatMPIAIJGetSeqAIJ"
    libpetsc.call(getter, mat, *map(ctypes.byref, parts))
    return parts


def _rows(mat: PETSc.Mat, part: ctypes.c_void_p, device: torch.device) -> SparseRows:
    """Read the arrays of a serial part of `mat`; petsc4py's getValuesCSR would copy them."""
    blocked = _family(mat) == "baij"
    size = stored_block_size(mat)
    count, done = libpetsc.PetscInt(), ctypes.c_int()
    starts_at, columns_at, values_at = (ctypes.c_void_p() for _ in range(3))
    results = map(ctypes.byref, (count, starts_at, columns_at, done))
    # Unshifted and in the type's own blocks, these are the Mat's arrays, with nothing to restore.
    libpetsc.call("MatGetRowIJ", part, libpetsc.PetscInt(0), 0, int(blocked), *results)
    # The host always has the pattern, so counting there does not wait for a GPU.
    blocks = int(tensor_at(starts_at.value, count.value + 1, INDEX, mat)[-1])
    on_gpu = mat.getType().endswith("cusparse") and HOST != device == device_of(mat)
    if on_gpu and _KNOWN_GPU_INDICES:
        # MatSeqAIJGetCSRAndMemType would leave out empty rows where the Mat compresses them.
        indices = map(ctypes.byref, (starts_at, columns_at))
        libpetsc.call("MatSeqAIJCUSPARSEGetIJ", part, 0, *indices)
        getter = "MatSeqAIJCUSPARSEGetArrayRead"
    else:
        # BAIJ's restore would raise the state, and with it ask for another set-up.
        device, getter = HOST, "MatSeqBAIJGetArray" if blocked else "MatSeqAIJGetArrayRead"
    libpetsc.call(getter, part, ctypes.byref(values_at))

    starts = tensor_at(starts_at.value, count.value + 1, INDEX, mat, device)
    values = tensor_at(values_at.value, blocks * size * size, SCALAR, mat, device)
    columns = tensor_at(columns_at.value, blocks, INDEX, mat, device)
    return SparseRows(starts, columns, values.view(blocks, size, size))

"""Stencil products, one short run of points along x at a time.

Each term is a simple loop over the run, whose result stays in the first-level cache meanwhile. So
one kernel serves every stencil, and memory is crossed once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from petsctorch.kernels._coefficients import FULL_KIND, Term, compile_time_size
from petsctorch.kernels._cpu import lanes
from petsctorch.kernels._cpu.compiler import Kernel, specialised, subroutine
from petsctorch.kernels._cpu.threads import run_split

_RUN_ENTRIES = 1024
_WIDTH = 4

# The columns of a plan's table. Addresses and offsets are those of the result's point (0, 0, 0).
_Z0, _Y0, _X0, _Z1, _Y1, _X1 = range(6)
_ADDRESS, _STEP_Z, _STEP_Y, _STEP_X, _STEP_ROW, _STEP_COLUMN, _IS_FULL = range(6, 13)
_SOURCE, _OFFSET, _SOURCE_Z, _SOURCE_Y = range(13, 17)


class Plan(NamedTuple):
    table: np.ndarray
    terms: Sequence[Term]  # keeps the addresses in the table good


def prepare(terms: Sequence[Term], sources: Sequence[tuple[int, ...]]) -> Plan:
    table = np.zeros((len(terms), _SOURCE_Y + 1), np.int64)
    for row, (coefficient, target, source, origin) in zip(table, terms, strict=True):
        steps = (*coefficient.stride(), 0, 0)[:5]
        _, ny, nx, size = sources[source]
        source_steps = ny * nx * size, nx * size, size
        row[:] = (
            *target,
            *np.add(target, coefficient.shape[:3]),
            coefficient.data_ptr() - np.dot(target, steps[:3]) * coefficient.element_size(),
            *steps,
            coefficient.ndim == 3 + FULL_KIND and size > 1,
            source,
            np.dot(np.subtract(origin, target), source_steps),
            *source_steps[:2],
        )
    return Plan(table, terms)


def multiply(plan: Plan, sources: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    nz, ny, nx, size = out.shape
    run = max(1, _RUN_ENTRIES // size)
    kernel = _multiply(compile_time_size(size, nz * ny * nx), f"f{out.element_size()}")
    addresses = np.array([source.data_ptr() for source in sources], np.int64)
    work = out.nbytes * (len(plan.table) + size) // 2
    runs = nz * ny * -(-nx // run)
    run_split(kernel, runs, work, plan.table, addresses, out.data_ptr(), ny, nx, size, run)


@subroutine
def _add_blocks(
    size: int, low: int, high: int, a: Any, step: int, down: int, across: int, x: Any, result: Any
) -> None:
    for point in range(low, high):
        for i in range(size):
            total = result[point * size + i]
            for j in range(size):
                total += a[point * step + i * down + j * across] * x[point * size + j]
            result[point * size + i] = total


@specialised
def _multiply(fixed_size: int, type_code: str) -> Kernel:
    real = np.dtype(type_code).type

    def kernel(
        first: int,
        last: int,
        table: Any,
        sources: Any,
        out: int,
        ny: int,
        nx: int,
        n: int,
        run: int,
    ) -> None:
        size = fixed_size if fixed_size else n
        zero, weights = lanes.zeros(real, _WIDTH), lanes.on_stack(_WIDTH * size, real)
        runs_in_row = (nx + run - 1) // run
        for index in range(first, last):
            row = index // runs_in_row
            z, y = row // ny, row % ny
            start = (index - row * runs_in_row) * run
            stop = min(nx, start + run)
            result = lanes.shifted(lanes.pointer(out, real), row * nx * size)
            for entry in range(start * size, stop * size):
                result[entry] = 0
            for number in range(table.shape[0]):
                term = lanes.pointer(table.ctypes.data + number * table.strides[0], np.int64)
                if z < term[_Z0] or z >= term[_Z1] or y < term[_Y0] or y >= term[_Y1]:
                    continue
                low, high = max(start, term[_X0]), min(stop, term[_X1])
                step, row_step, column_step = term[_STEP_X], term[_STEP_ROW], term[_STEP_COLUMN]
                a = lanes.shifted(
                    lanes.pointer(term[_ADDRESS], real), z * term[_STEP_Z] + y * term[_STEP_Y]
                )
                x = lanes.shifted(
                    lanes.pointer(sources[term[_SOURCE]], real),
                    term[_OFFSET] + z * term[_SOURCE_Z] + y * term[_SOURCE_Y],
                )
                if term[_IS_FULL] and column_step == 1:
                    _add_blocks(size, low, high, a, step, size, 1, x, result)
                elif term[_IS_FULL]:
                    _add_blocks(size, low, high, a, step, 1, size, x, result)
                elif step == 0 and high - low >= _WIDTH:
                    # The weights repeat after _WIDTH points, which fill `size` whole vectors.
                    for point in range(_WIDTH):
                        for i in range(size):
                            weights[point * size + i] = a[i * row_step]
                    whole = high - (high - low) % _WIDTH
                    for at in range(low * size, whole * size, _WIDTH * size):
                        for entry in range(0, _WIDTH * size, _WIDTH):
                            product = lanes.load(weights, entry, zero) * lanes.load(
                                x, at + entry, zero
                            )
                            lanes.store(
                                result, at + entry, lanes.load(result, at + entry, zero) + product
                            )
                    for entry in range(whole * size, high * size):
                        result[entry] += weights[entry - whole * size] * x[entry]
                elif step == size and (row_step == 1 or size == 1):
                    for entry in range(low * size, high * size):
                        result[entry] += a[entry] * x[entry]
                else:
                    for point in range(low, high):
                        for i in range(size):
                            entry = point * size + i
                            result[entry] += a[point * step + i * row_step] * x[entry]

    return kernel

"""Stencil products, one short run of points along x at a time.

One fused sweep takes the terms that are constant along the run and one term of full blocks, so that
their arithmetic overlaps the wait for memory. Each other term is a simple loop over the run, whose
result stays in the first-level cache meanwhile. So one kernel serves every stencil.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from petsctorch.codegen.cpu import lanes
from petsctorch.codegen.cpu.compiler import Kernel, specialised, subroutine
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.coefficients import FULL_KIND, Term, compile_time_size

_RUN_ENTRIES = 2048
_WIDTH = 4
_MOST_FUSED = 27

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


@intrinsic
def _sum_of_lanes(_: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        whole = values[0]
        for half in (2, 1):
            mask = ir.VectorType(ir.IntType(32), _WIDTH)([i ^ half for i in range(_WIDTH)])
            whole = builder.fadd(whole, builder.shuffle_vector(whole, whole, mask))
        return builder.extract_element(whole, ir.IntType(32)(0))

    return vector.dtype(vector), emit


@subroutine
def _add_by_rows(size: int, a: Any, x: Any, result: Any, zero: Any) -> None:
    whole = size - size % _WIDTH
    for i in range(size):
        total = result[i]
        if whole:
            partial = zero
            for j in range(0, whole, _WIDTH):
                partial += lanes.load(a, i * size + j, zero) * lanes.load(x, j, zero)
            total += _sum_of_lanes(partial)  # type: ignore[call-arg]
        for j in range(whole, size):
            total += a[i * size + j] * x[j]
        result[i] = total


@subroutine
def _add_by_columns(size: int, a: Any, x: Any, result: Any) -> None:
    for j in range(size):
        weight = x[j]
        for i in range(size):
            result[i] += a[j * size + i] * weight


@subroutine
def _add_term(
    size: int, term: Any, low: int, high: int, a: Any, x: Any, result: Any, zero: Any
) -> None:
    step, row_step = term[_STEP_X], term[_STEP_ROW]
    if term[_IS_FULL]:
        for point in range(low, high):
            block, at = lanes.shifted(a, point * step), point * size
            if term[_STEP_COLUMN] == 1:
                _add_by_rows(size, block, lanes.shifted(x, at), lanes.shifted(result, at), zero)
            else:
                _add_by_columns(size, block, lanes.shifted(x, at), lanes.shifted(result, at))
    elif step == size and (row_step == 1 or size == 1):
        for entry in range(low * size, high * size):
            result[entry] += a[entry] * x[entry]
    else:
        for point in range(low, high):
            for i in range(size):
                entry = point * size + i
                result[entry] += a[point * step + i * row_step] * x[entry]


@specialised
def _multiply(fixed_size: int, type_code: str) -> Kernel:
    real, itemsize = np.dtype(type_code).type, np.dtype(type_code).itemsize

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
        zero = lanes.zeros(real, _WIDTH)
        # Constant weights repeat after _WIDTH points, which fill `size` whole vectors.
        period = _WIDTH * size
        weights = lanes.on_stack(_MOST_FUSED * period, real)
        inputs, holds = lanes.on_stack(_MOST_FUSED, np.int64), lanes.on_stack(_MOST_FUSED, np.int64)
        for slot in range(_MOST_FUSED):
            holds[slot] = 0
        # For each term that reaches the run: its number, addresses, and whether it is fused.
        active = lanes.on_stack(4 * len(table), np.int64)
        runs_in_row = (nx + run - 1) // run
        for index in range(first, last):
            row = index // runs_in_row
            z, y = row // ny, row % ny
            start = (index - row * runs_in_row) * run
            stop = min(nx, start + run)
            result = lanes.shifted(lanes.pointer(out, real), row * nx * size)
            # The fused sweep covers whole vectors, and leaves the ends to the neighbours along x.
            inner = min(start + 1, stop)
            outer = inner + max(stop - 1 - inner, 0) // _WIDTH * _WIDTH
            count = constants = blocks_at = block_inputs_at = block_step = 0
            for number in range(len(table)):
                term = lanes.pointer(table.ctypes.data + number * table.strides[0], np.int64)
                if z < term[_Z0] or z >= term[_Z1] or y < term[_Y0] or y >= term[_Y1]:
                    continue
                a_at = term[_ADDRESS] + (z * term[_STEP_Z] + y * term[_STEP_Y]) * itemsize
                offset = term[_OFFSET] + z * term[_SOURCE_Z] + y * term[_SOURCE_Y]
                x_at = sources[term[_SOURCE]] + offset * itemsize
                fused = term[_X0] <= inner < outer <= term[_X1]
                if fused and term[_IS_FULL] and term[_STEP_COLUMN] == 1 and not blocks_at:
                    blocks_at, block_inputs_at, block_step = a_at, x_at, term[_STEP_X]
                elif fused and not (term[_IS_FULL] or term[_STEP_X]) and constants < _MOST_FUSED:
                    if holds[constants] != a_at:
                        for entry in range(period):
                            weight = lanes.pointer(a_at, real)[entry % size * term[_STEP_ROW]]
                            weights[constants * period + entry] = weight
                    holds[constants], inputs[constants] = a_at, x_at
                    constants += 1
                else:
                    fused = False
                active[4 * count], active[4 * count + 1] = number, a_at
                active[4 * count + 2], active[4 * count + 3] = x_at, fused
                count += 1

            for at in range(inner, outer, _WIDTH):
                for entry in range(0, period, _WIDTH):
                    total = zero
                    for slot in range(constants):
                        values = lanes.load(
                            lanes.pointer(inputs[slot], real), at * size + entry, zero
                        )
                        total += lanes.load(weights, slot * period + entry, zero) * values
                    lanes.store(result, at * size + entry, total)
                for point in range(at, at + _WIDTH if blocks_at else at):
                    block = lanes.shifted(lanes.pointer(blocks_at, real), point * block_step)
                    x = lanes.shifted(lanes.pointer(block_inputs_at, real), point * size)
                    _add_by_rows(size, block, x, lanes.shifted(result, point * size), zero)

            for entry in range(start * size, inner * size):
                result[entry] = 0
            for entry in range(outer * size, stop * size):
                result[entry] = 0
            for slot in range(0, 4 * count, 4):
                term = lanes.pointer(table.ctypes.data + active[slot] * table.strides[0], np.int64)
                a, x = lanes.pointer(active[slot + 1], real), lanes.pointer(active[slot + 2], real)
                low, high = max(start, term[_X0]), min(stop, term[_X1])
                if active[slot + 3]:
                    _add_term(size, term, low, inner, a, x, result, zero)
                    low = outer
                _add_term(size, term, low, high, a, x, result, zero)

    return kernel

"""Stencil products in one launch: a program sums all terms on a run of entries along x.

The terms are a table on the device, so one compiled kernel serves every stencil and grid.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else, padded, programs_for
from petsctorch.kernels.coefficients import FULL_KIND, Term
from petsctorch.kernels.small.triton_vectors import indices, program
from petsctorch.kernels.stencil import _torch as plain

# A row of the table has three numbers from each of these, for z, y and x: the box's first and
# last point in the result, and its strides in the coefficient and in the source.
_FIRST, _STOP, _STEPS, _SOURCE_STEPS = map(tl.constexpr, range(0, 12, 3))
_ADDRESS, _ROW_STEP, _COLUMN_STEP, _IS_FULL, _SOURCE, _ORIGIN = map(tl.constexpr, range(12, 18))
# The first and last row of a block that a term adds to.
_TOP, _BOTTOM, _WIDTH = map(tl.constexpr, range(18, 21))


class Plan(NamedTuple):
    table: Tensor | None
    terms: Sequence[Term]  # keeps the addresses in the table good


def prepare(terms: Sequence[Term], sources: Sequence[tuple[int, ...]]) -> Plan:
    rows = []
    for term in terms:
        coefficient, (_, ny, nx, size) = term.coefficient, sources[term.source]
        steps, source_steps = (*coefficient.stride(), 0, 0), (ny * nx * size, nx * size, size)
        stops = [span.stop for span in term.box(term.target)]
        origin = sum(at * step for at, step in zip(term.origin, source_steps, strict=True))
        full = coefficient.ndim == 3 + FULL_KIND
        top, column = term.entry or (0, 0)
        place = coefficient.data_ptr(), *steps[3:5], full, term.source, origin + column - top
        bottom = top if term.entry else size - 1
        rows.append([*term.target, *stops, *steps[:3], *source_steps, *place, top, bottom])
    if not rows:
        return Plan(None, terms)
    return Plan(torch.tensor(rows, dtype=torch.int64, device=terms[0].coefficient.device), terms)


@or_else(lambda plan, sources, out: plain.multiply(plan.terms, sources, out))
def multiply(plan: Plan, sources: Sequence[Tensor], out: Tensor) -> None:
    if plan.table is None:
        out.zero_()
        return
    nz, ny, nx, size = out.shape
    run = min(512, max(32, padded(nx * size)))
    if run > 128 and -nx * size % run > nx * size // 4:
        run = 128
    runs = programs_for(nx * size, run)
    multiply_stencil(
        nz * ny * runs,
        *(out, tuple(sources), plan.table, len(plan.table), ny, nx, runs),
        N=size,
        RUN=run,
        num_warps=max(1, run // (128 if size <= 2 else 64)),
    )


@Kernel
def multiply_stencil(
    out: tl.tensor,
    sources: tl.tuple,
    table: tl.tensor,
    terms: tl.tensor,
    ny: tl.tensor,
    nx: tl.tensor,
    runs: tl.tensor,
    N: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    row, entry = program() // runs, program() % runs * RUN + indices(RUN)
    z, y, x, i = row // ny, row % ny, entry // N, entry % N
    total = tl.zeros((RUN,), out.dtype.element_ty)
    number = tl.zeros((), tl.int64)
    while number < terms:
        term = table + number * _WIDTH
        dz, dy = z - tl.load(term + _FIRST), y - tl.load(term + _FIRST + 1)
        before = (z < tl.load(term + _STOP)) & (y < tl.load(term + _STOP + 1))
        if (dz >= 0) & (dy >= 0) & before:
            dx = x - tl.load(term + _FIRST + 2)
            live = (dx >= 0) & (x < tl.load(term + _STOP + 2))
            live &= (i >= tl.load(term + _TOP)) & (i <= tl.load(term + _BOTTOM))
            a = tl.load(term + _ADDRESS).to(out.dtype)
            a += dz * tl.load(term + _STEPS) + dy * tl.load(term + _STEPS + 1)
            entries = a + dx * tl.load(term + _STEPS + 2) + i * tl.load(term + _ROW_STEP)
            source, which = sources[0], tl.load(term + _SOURCE)
            for other in tl.static_range(1, len(sources)):
                if which == other:
                    source = sources[other]
            source += dz * tl.load(term + _SOURCE_STEPS) + dy * tl.load(term + _SOURCE_STEPS + 1)
            point = source + tl.load(term + _ORIGIN) + dx * N
            if tl.load(term + _IS_FULL) != 0:
                step = tl.load(term + _COLUMN_STEP)
                for j in tl.static_range(N):
                    value = tl.load(point + j, live, other=0)
                    total += tl.load(entries + j * step, live, other=0) * value
            else:
                total += tl.load(entries, live, other=0) * tl.load(point + i, live, other=0)
        number += 1
    tl.store(out + row * nx * N + entry, total, x < nx)

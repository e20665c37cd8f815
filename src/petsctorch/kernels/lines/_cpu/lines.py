"""Block-tridiagonal lines on the CPU, one line in each SIMD lane. See `_line_pack`."""

from typing import Any

from torch import Tensor

from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.coefficients import FULL_KIND, compile_time_size
from petsctorch.kernels.lines._cpu.factor import factor_lines
from petsctorch.kernels.lines._cpu.solve import solve_lines
from petsctorch.kernels.lines._pack import LinePack
from petsctorch.kernels.pivots import limits_for


def factor(
    pack: LinePack,
    lower: Tensor,
    diagonal: Tensor,
    upper: Tensor,
    report: Tensor,
    corners: Tensor | None,
) -> None:
    limits = limits_for(diagonal.dtype)
    run_split(
        factor_lines(*_constants(pack, diagonal)),
        len(pack.lines),
        pack.inverses.numel() * pack.size * 8,
        *_describe(pack),
        *((c.data_ptr(), c.stride(0), c.ndim - 1) for c in (lower, diagonal, upper)),
        report.data_ptr(),
        address(corners),
        (*limits, limits.carried, limits.kept),
    )


def solve(
    pack: LinePack, b: Tensor, out: Tensor | None, transpose: bool, ends: Tensor | None
) -> None:
    columns = b.shape[1] if b.ndim == 2 else 1
    run_split(
        solve_lines(*_constants(pack, b), pack.kind == FULL_KIND and pack.size > 1),
        len(pack.lines),
        pack.inverses.numel() * columns * 16,
        *_describe(pack),
        (b.data_ptr(), b.stride(0), b.stride(-1)),
        (0, 0, 0) if out is None else (out.data_ptr(), out.stride(0), out.stride(-1)),
        address(ends),
        columns,
        transpose,
    )


def _constants(pack: LinePack, like: Tensor) -> tuple[Any, ...]:
    tiles, length, _, lanes = pack.inverses.shape
    names = [TYPE_NAMES[t.dtype] for t in (like, pack.inverses, pack.lower)]
    return *names, lanes, compile_time_size(pack.size, tiles * length * lanes)


def _describe(pack: LinePack) -> tuple[tuple[int, ...], ...]:
    entries = pack.lower.shape[2]
    coupling_step = 0 if pack.has_constant_couplings else pack.lower.stride(1)
    held = pack.lines, pack.starts, pack.inverses, pack.scales, pack.lower, pack.upper
    sizes = pack.size, pack.inverses.shape[1], pack.step, entries, coupling_step
    return sizes, tuple(map(address, held))

"""Block-tridiagonal lines, each factored or solved whole in one launch."""

from torch import Tensor

from petsctorch.codegen.triton.launch import (
    columns_of,
    or_else,
    padded,
    programs_for,
    vector_steps,
)
from petsctorch.kernels.lines._pack import LinePack
from petsctorch.kernels.lines._torch import lines as plain
from petsctorch.kernels.lines._triton.factor import factor_lines
from petsctorch.kernels.lines._triton.solve import solve_lines
from petsctorch.kernels.pivots import limits_for
from petsctorch.kernels.small.triton_matrices import shape_for


@or_else(plain.factor)
def factor(
    pack: LinePack,
    lower: Tensor,
    diagonal: Tensor,
    upper: Tensor,
    report: Tensor,
    corners: Tensor | None,
) -> None:
    # Several matrices are alive at once, and lines are few, so each thread holds little.
    shape, slots = shape_for(pack.size, each_thread=2), pack.lines.numel()
    limits = limits_for(diagonal.dtype)
    factor_lines(
        programs_for(slots, shape["B"]),
        *(diagonal, lower, upper, diagonal.stride(0), lower.stride(0), upper.stride(0)),
        *(pack.lines, pack.starts, pack.inverses, pack.scales, pack.lower, pack.upper),
        *(report, corners, slots, pack.inverses.shape[1], pack.step),
        MOST_ROUNDINGS=limits.roundings,
        MOST_CARRIED=limits.carried,
        KEPT=limits.kept,
        DIAGONAL_KIND=diagonal.ndim - 1,
        LOWER_KIND=lower.ndim - 1,
        UPPER_KIND=upper.ndim - 1,
        KIND=pack.kind,
        CONSTANT=pack.has_constant_couplings,
        LANES=pack.lines.shape[1],
        **shape,
    )


@or_else(plain.solve)
def solve(
    pack: LinePack, b: Tensor, out: Tensor | None, transpose: bool, ends: Tensor | None
) -> None:
    work = b.new_empty(b.shape) if out is None else out
    width, slots, columns = padded(pack.size), pack.lines.numel(), columns_of(b)
    # Each step waits for the one before, so lines are spread over as many warps as can be filled.
    each = max(32 // width, 4)
    solve_lines(
        programs_for(slots, each) * columns,
        *(b, work, ends, pack.lines, pack.starts, pack.inverses, pack.scales),
        *((pack.upper, pack.lower) if transpose else (pack.lower, pack.upper)),
        *(slots, pack.inverses.shape[1], pack.step, columns),
        *(*vector_steps(b), *vector_steps(work)),
        TRANSPOSE=bool(transpose),
        FINDS_ENDS=out is None,
        KIND=pack.kind,
        CONSTANT=pack.has_constant_couplings,
        LANES=pack.lines.shape[1],
        N=pack.size,
        W=width,
        B=each,
        num_warps=1,
    )

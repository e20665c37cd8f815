"""Block-tridiagonal lines on the CPU, with one line in each lane."""

from torch import Tensor

from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.arguments import address, vector_layout
from petsctorch.kernels.lines._cpu.factor import factor_lines
from petsctorch.kernels.lines._cpu.pack import Format, arguments_of
from petsctorch.kernels.lines._cpu.solve import solve_lines
from petsctorch.kernels.lines._pack import LinePack


def factor(
    pack: LinePack,
    lower: Tensor,
    diagonal: Tensor,
    upper: Tensor,
    report: Tensor,
    corners: Tensor | None,
) -> None:
    run_split(
        factor_lines(Format.of(pack, diagonal), corners is not None),
        len(pack.lines),
        pack.inverses.numel() * pack.size * 8,
        *arguments_of(pack),
        *(each for c in (lower, diagonal, upper) for each in (address(c), c.stride(0), c.ndim - 1)),
        address(report),
        address(corners),
    )


def solve(
    pack: LinePack, b: Tensor, out: Tensor | None, transpose: bool, ends: Tensor | None
) -> None:
    layout = columns, b_stride, _, out_stride, _ = vector_layout(b, b if out is None else out)
    run_split(
        solve_lines(Format.of(pack, b), transpose, b_stride == out_stride == 1),
        len(pack.lines),
        pack.inverses.numel() * columns * 16,
        *arguments_of(pack),
        *(address(b), address(out), address(ends)),
        *layout,
    )

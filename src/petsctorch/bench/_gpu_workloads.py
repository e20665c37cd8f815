"""The calls that the GPU benchmark times, built on any device."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch import kernels
from petsctorch.kernels.coefficients import Term
from petsctorch.kernels.ilu import BlockFactors, Method
from petsctorch.kernels.stencil import StencilProduct


class Workload(NamedTuple):
    ours: Callable[[], Tensor]
    nbytes: int  # the least that must cross the memory bus
    # Torch's own call, where it has one. Otherwise the rival is the plain torch back end.
    stock: Callable[[], Tensor] | None = None


class _Builder:
    def __init__(self, side: int, device: torch.device) -> None:
        self._grid, self._points, self._device = (side,) * 3, side**3, device

    def _random(self, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(sum(shape))
        return torch.rand(shape, dtype=torch.float64, device=self._device, generator=generator)

    def _blocks(self, n: int) -> Tensor:
        blocks = self._random(self._points, n, n)
        blocks.diagonal(dim1=1, dim2=2).add_(n + 6)
        return blocks

    def _vectors(self, n: int) -> tuple[Tensor, Tensor]:
        x = self._random(self._points * n)
        return x, torch.empty_like(x)

    def block_apply(self, n: int, factor: str, precision: str) -> Workload:
        blocks, (x, out) = self._blocks(n), self._vectors(n)
        held = kernels.BlockDiagonal(blocks, factor=factor, precision=precision, keep_blocks=False)
        stock = partial(torch.bmm, kernels.inverse(blocks), x.view(-1, n, 1))
        return Workload(partial(held.solve, x, out=out), held.nbytes + 2 * x.nbytes, stock)

    def inverse(self, n: int) -> Workload:
        a = self._blocks(n)
        return Workload(
            lambda: kernels.inverse_ex(a)[0], 2 * a.nbytes, lambda: torch.linalg.inv_ex(a)[0]
        )

    def triangular(self, n: int) -> Workload:
        a, b = self._blocks(n), self._random(self._points, n, 1)
        ours, stock = (
            partial(solve, a, b, upper=False)
            for solve in (kernels.solve_triangular, torch.linalg.solve_triangular)
        )
        return Workload(ours, a.nbytes * (n + 1) // (2 * n) + 2 * b.nbytes, stock)

    def product(self, n: int) -> Workload:
        a = self._blocks(n)
        b = a + 1
        return Workload(partial(kernels.bmm, a, b), 3 * a.nbytes, partial(torch.bmm, a, b))

    def low_rank(self, size: int, rank: int) -> Workload:
        count = max(1, 4 * self._points // size)
        u, x = self._random(count, size, rank), self._random(count * size)
        held = kernels.LowRankBlockDiagonal(u, self._random(count, rank), u, diagonal=1.0)
        return Workload(partial(held.solve, x, out=torch.empty_like(x)), held.nbytes + 2 * x.nbytes)

    def lines(self, n: int, axis: int) -> Workload:
        blocks, (x, out) = self._blocks(n).unflatten(0, self._grid), self._vectors(n)
        held = kernels.BlockTridiagonal(-1.0, blocks, -1.0, axis=axis, keep_blocks=False)
        return Workload(partial(held.solve, x, out=out), held.nbytes + 2 * x.nbytes)

    def _star(self, n: int) -> list[Term]:
        terms = [Term(self._blocks(n).unflatten(0, self._grid), (0, 0, 0), 0, (0, 0, 0))]
        for shift in [(1, 0, 0), (0, 1, 0), (0, 0, 1)]:
            box = [side - step for side, step in zip(self._grid, shift, strict=True)]
            coupling = self._random(n).neg_().expand(*box, n)
            terms += [Term(coupling, shift, 0, (0, 0, 0)), Term(coupling, (0, 0, 0), 0, shift)]
        return terms

    def stencil(self, n: int) -> Workload:
        terms = self._star(n)
        x, out = (vector.view(*self._grid, n) for vector in self._vectors(n))
        product = StencilProduct(terms, [x.shape], x)

        def multiply() -> Tensor:
            product.multiply([x], out)
            return out

        return Workload(multiply, terms[0].coefficient.nbytes + 2 * x.nbytes)

    def sweeps(self, n: int, colours: bool) -> Workload:
        x, out = self._vectors(n)
        held = BlockFactors(n, x, Method(colours=colours))
        held.update_from_terms(self._star(n), self._grid)

        def solve() -> Tensor:
            held.solve(x, out, False)
            return out

        return Workload(solve, held.nbytes)


def workloads(side: int, device: torch.device) -> dict[str, Callable[[], Workload]]:
    """Name a builder for each workload on `side`³ points."""
    build = _Builder(side, device)
    named: dict[str, Callable[[], Workload]] = {}
    for n in (3, 5, 8):
        named[f"block apply, n={n}"] = partial(build.block_apply, n, "inverse", "full")
        named[f"triangular solve, n={n}"] = partial(build.triangular, n)
        named[f"inverse, n={n}"] = partial(build.inverse, n)
    named |= {
        "block apply, n=5, single": partial(build.block_apply, 5, "inverse", "single"),
        "block apply, n=5, half": partial(build.block_apply, 5, "inverse", "half"),
        "block apply, n=5, LU": partial(build.block_apply, 5, "lu", "full"),
        "bmm, n=5": partial(build.product, 5),
        "low-rank solve, n=64, rank 4": partial(build.low_rank, 64, 4),
        "lines along z, n=5": partial(build.lines, 5, 0),
        "lines along x, n=5": partial(build.lines, 5, 2),
        "stencil multiply, n=5": partial(build.stencil, 5),
    }
    if all(map(importlib.util.find_spec, ("llvmlite", "scipy"))):  # They order the rows.
        named["ILU sweeps by colour, n=5"] = partial(build.sweeps, 5, True)
        named["ILU sweeps by level, n=5"] = partial(build.sweeps, 5, False)
    return named

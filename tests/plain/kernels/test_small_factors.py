"""The eliminations that the CPU's kernels share, against SciPy's LAPACK."""

import numpy as np
import pytest
import scipy.linalg

from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Kind
from petsctorch.kernels.small import cpu_factors
from petsctorch.kernels.small.cpu_pivot_order import Workspace, invert_keeping_symmetry

N = 4


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    """The cache knows the package's sources, but not this file's."""
    monkeypatch.setattr("petsctorch.codegen.disk_cache.cache_folder", lambda: None)


@pytest.fixture(
    params=[
        ("float64", 8, "unrolled"),
        ("float64", 1, "unrolled"),
        ("float64", 2, "known"),
        ("float32", 4, "unknown"),
    ],
    ids=str,
)
def lanes(request):
    return Lanes(request.node.name, *request.param)


class Lanes:
    def __init__(self, name, dtype, width, size):
        self.name, self.known, self.unrolled = name, size != "unknown", size == "unrolled"
        self.kind, self.tolerance = Kind(dtype, width), 500 * np.finfo(dtype).eps
        self.blocks = np.random.default_rng(0).standard_normal((8, N, N)).astype(dtype)

    def run(self, body, a):
        """Return a, pivots, x and the result of `body(code, a, n, pivots, x)`; x is 1, 2, ..."""
        kind, count = self.kind, len(a)

        @traced
        def kernel(code, name):
            size, code.unrolled = code.integer(), self.unrolled
            n = N if self.known else size
            a = Tile(code.pointer(kind.dtype), kind, n)
            pivots = Tile(code.pointer("uint8"), kind.of("int32"))
            x, result = (Tile(code.pointer(kind.dtype), kind) for _ in range(2))
            result[0] = code.call(body, a, n, pivots, x, returns=kind)

        x = np.tile(np.arange(1, N + 1, dtype=kind.dtype), (count, 1))
        arrays = [a, np.zeros((count, N), np.uint8), x, np.zeros(count, kind.dtype)]
        tiled = [np.moveaxis(v.reshape(-1, kind.width, *v.shape[1:]), 1, -1).copy() for v in arrays]
        for tile in range(count // kind.width):
            kernel(self.name)(N, *(v[tile].ctypes.data for v in tiled))
        return [np.moveaxis(t, -1, 1).reshape(v.shape) for t, v in zip(tiled, arrays, strict=True)]

    def assert_close(self, found, expected):
        assert np.abs(found - expected).max() <= self.tolerance * np.abs(expected).max()


def test_lu_has_lapacks_pivots_and_info(lanes):
    a = lanes.blocks
    a[0, 2], a[1, :, 1], a[2, 0, 3] = a[0, 0], 0, np.nan
    factors, pivots, _, info = lanes.run(lambda c, a, n, p, x: cpu_factors.lu(c, a, n, p), a)
    assert info.tolist() == [N, 2, -1, 0, 0, 0, 0, 0]
    for block in (1, *range(3, 8)):
        expected, rows, _ = scipy.linalg.lapack.dgetrf(a[block])
        lanes.assert_close(factors[block], expected)
        assert pivots[block].tolist() == rows.tolist()


@pytest.mark.parametrize("transposed", [False, True])
def test_lu_solves(lanes, transposed):
    def solve(code, a, n, pivots, x):
        info = cpu_factors.lu(code, a, n, pivots)
        cpu_factors.lu_solve(code, a, n, pivots, x, transposed)
        return info

    a = lanes.blocks
    a[:, 0, 0] = a[:, 3, 0] = 0
    _, _, x, info = lanes.run(solve, a)
    assert not info.any()
    inverse = np.linalg.inv(a.swapaxes(1, 2) if transposed else a)
    lanes.assert_close(x, inverse @ np.arange(1, N + 1))


def test_cholesky_keeps_to_the_lower_triangle(lanes):
    a = lanes.blocks @ lanes.blocks.swapaxes(1, 2) + np.eye(N, dtype=lanes.kind.dtype)
    given = np.where(np.tri(N, dtype=bool), a, np.nan)
    given[0, 2, 2] = -1
    factors, _, _, info = lanes.run(lambda c, a, n, p, x: cpu_factors.cholesky(c, a, n), given)
    assert info.tolist() == [3, *[0] * 7]
    lanes.assert_close(np.tril(factors[1:]), np.linalg.cholesky(a[1:]))
    assert np.array_equal(np.isnan(factors[1:]), np.isnan(given[1:]))


def test_an_inverse_keeps_symmetry_and_tells_of_failure(lanes):
    def invert(code, a, n, *_):
        return invert_keeping_symmetry(code, a, n, Workspace.of(code, a.kind, N))

    a = lanes.blocks
    a[0, 2], a[1, 0, 3], a[2] = a[0, 0], np.inf, a[2] + a[2].T
    inverses, _, _, trouble = lanes.run(invert, a)
    assert np.isnan(trouble[:2]).all() and not trouble[2:].any()
    lanes.assert_close(inverses[2:], np.linalg.inv(a[2:]))
    assert np.array_equal(inverses[2], inverses[2].T)

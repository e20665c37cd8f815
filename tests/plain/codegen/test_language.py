"""The CPU's vector language, against NumPy."""

import numpy as np
import pytest

from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Kind, joined, maximum, where


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    """The cache knows the package's sources, but not this file's."""
    monkeypatch.setattr("petsctorch.codegen.disk_cache.cache_folder", lambda: None)


@pytest.mark.parametrize("width", [1, 3, 8])
def test_a_masked_tail_touches_nothing_beyond_the_end(width):
    @traced
    def clipped(code, width):
        count, factor = code.integer(), code.real()
        x, out, kind = code.pointer("int16"), code.pointer("float32"), Kind("float64", width)
        for at in code.loop(0, count, width):
            live = code.lane_numbers(width) + at < count if width > 1 else None
            out.store(at, maximum(1 - x.load(at, kind, live) * factor, 0), live)

    x, out = np.arange(-9, 10, dtype=np.int16), np.full(24, -1, np.float32)
    clipped(width)(len(x), 0.25, x.ctypes.data, out.ctypes.data)
    np.testing.assert_array_equal(out, [*np.maximum(1 - x / 4, 0), *[-1] * 5])


@pytest.mark.parametrize("known", [0, 3])
def test_one_source_serves_known_and_unknown_sizes(known):
    def trace_of_square(code, a, n):
        total = code.variable(0, a.kind)
        for i in code.span(0, n):
            for j in code.span(n - 1, -1, -1):
                total.value += a[i, j] * a.transposed().row(i)[j]
        return total.value

    @traced
    def twice(code, known):
        size, blocks, out = code.integer(), code.pointer("float64"), code.pointer("float64")
        n, kind = known or size, Kind("float64", 4)
        a = code.tile(kind, n, n)
        for entry in code.loop(0, n * n):
            Tile(a.pointer, kind)[entry] = blocks[code.lane_numbers(4) * (n * n) + entry]
        first, second = (code.call(trace_of_square, a, n, returns=kind) for _ in range(2))
        out[3 - code.lane_numbers(4)] = joined((first + second).lanes()).shuffled([3, 2, 1, 0])

    blocks, out = np.random.default_rng(0).random((4, 3, 3)), np.empty(4)
    twice(known)(3, blocks.ctypes.data, out.ctypes.data)
    np.testing.assert_allclose(out, 2 * np.einsum("bij,bji->b", blocks, blocks), rtol=1e-14)


def test_branches_and_ways_out_of_a_loop():
    @traced
    def collatz(code):
        x, steps = code.variable(code.integer()), code.variable(0)
        code.return_if(x.value < 1, -1)
        with code.repeat() as loop:
            loop.break_if(x.value.equals(1))
            for is_even in code.either((x.value % 2).equals(0)):
                x.value = x.value // 2 if is_even else 3 * x.value + 1
            steps.value += code.table([0, 1], "uint8")[where(x.value > 0, 1, 0)]
        return steps.value

    assert [collatz()(x) for x in (0, 1, 27)] == [-1, 0, 111]


def test_a_workspace_that_cannot_be_had_is_a_memory_error():
    @traced
    def greedy(code):
        code.pointer("int64")[0] = code.scratch(code.integer(), "float64").address

    out = np.zeros(1, np.int64)
    greedy()(1000, out.ctypes.data)
    assert out[0] and out[0] % 64 == 0
    with pytest.raises(MemoryError, match="greedy"):
        greedy()(1 << 58, out.ctypes.data)


def test_python_cannot_branch_on_a_value():
    @traced
    def mistaken(code):
        return 1 if code.integer() > 0 else 0

    with pytest.raises(TypeError, match="only when the kernel runs"):
        mistaken()

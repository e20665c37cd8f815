"""Programs on strided views against plain torch."""

import ctypes
import mmap
from pathlib import Path

import pytest
import torch
from support.boxes import check_random_box
from support.launch import python

from petsctorch.codegen.backends import forced
from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.cpu.boxwise import over_box
from petsctorch.codegen.graph import Graph
from petsctorch.codegen.program import Program

SHAPES = [(3, 2, 37), (2, 3, 16), (1, 5, 3), (4, 1, 1), (2, 0, 5)]


def check(seed, shape, **more):
    found, expected, tolerance = check_random_box(seed, shape, **more)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("seed", range(8))
def test_random_layouts(seed, backend):
    with forced(backend):
        for shape in SHAPES:
            check(seed, shape)


def test_a_face_across_x_a_long_program_and_many_entries_at_a_point():
    check(1, (50, 50, 2))
    check(2, (2, 2, 19), terms=300)
    for seed in (1, 3):
        check(seed, (2, 2, 19), dofs=[35])


def test_threads_share_rows_and_parts_of_one():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for seed in range(8):
            check(seed, (3, 5, 1001))
        check(2, (1, 1, 70_001))
        for seed in range(3):  # Large boxes have a body for whole vectors, and one for the ends.
            check(seed, (3, 7, 1001))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("cpu", ["generic", "haswell"])
def test_narrower_vectors(cpu):
    if cpu == "haswell" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    code = """if True:
        import sys, torch
        sys.path.append(sys.argv[1])
        from support.boxes import check_random_box
        for seed in (2, 3, 4):
            found, expected, tolerance = check_random_box(seed, (2, 3, 21))
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
        """
    features = "+avx,+avx2,+fma" if cpu == "haswell" else ""
    env = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    python(code, Path(__file__).parents[2], env=env, forked=True)


def mean_of_two():
    graph = Graph()
    sides = [graph.input(), graph.input()]
    mean = graph.multiply(graph.add(*sides), graph.constant(0.5))
    return Program(graph, {"sides": sides}, {"mean": [mean]})


def test_one_colour_is_relaxed_in_place_up_to_the_edge_of_memory_by_one_kernel():
    pages = torch.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype=torch.float64).view(3, -1)
    for fence in pages[::2]:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.data_ptr()), mmap.PAGESIZE, 0)
    compiled = over_box.cache_info().currsize
    for n in range(3, 40, 2):
        for row in (pages[1, :n], pages[1, -n:]):
            expected = row.copy_(torch.rand(n)).clone()
            expected[1::2] = (row[:-1:2] + row[2::2]) / 2
            x = row.view(1, 1, n)
            Boxwise(
                mean_of_two(), {"sides": [x[..., :-1:2], x[..., 2::2]], "mean": [x[..., 1::2]]}
            )()
            assert torch.equal(row, expected)
    assert over_box.cache_info().currsize == compiled + 1


def test_views_and_tensors_that_do_not_fit_are_refused():
    x, out = torch.rand(2, 5), [torch.empty(5)]
    for views, words in (
        ({"sides": [x[0]], "mean": out}, "2 entries, but 1"),
        ({"sides": [x[0], x[1].clone()], "mean": out}, "one storage"),
        ({"sides": [x[0], x[1, 1:]], "mean": out}, "not of one box"),
        ({"sides": list(x), "mean": [torch.empty(1)]}, "must not be broadcast"),
    ):
        with pytest.raises(ValueError, match=words):
            Boxwise(mean_of_two(), views)
    box = Boxwise(mean_of_two(), {"sides": list(x.to("meta")), "mean": out})
    with pytest.raises(TypeError, match=r"must give \['sides'\]"):
        box()
    for wrong in (x[0], x.double(), x.T, 1.0):
        with pytest.raises(ValueError, match=r"10 entries of torch\.float32"):
            box(sides=wrong)

"""The CPU's stencil product against a sum of dense blocks, for every way that terms can lie."""

import itertools

import numpy as np
import pytest
import torch

from petsctorch.kernels.coefficients import FULL_KIND, Term, promoted
from petsctorch.kernels.stencil import StencilProduct


def random_terms(random, shape, halo, dtype):
    """Yield a term of each kind, constant along x or not, dense, transposed or with gaps."""
    n = shape[-1]
    for kind, constant, gap, source in itertools.product(range(3), (True, False), (1, 2), (0, 1)):
        room = np.minimum(shape, (shape, halo)[source])[:3]
        box = [max(1, extent - random.integers(3)) for extent in room]
        target, origin = (
            tuple(
                int(random.integers(extent - part + 1))
                for extent, part in zip(whole, box, strict=True)
            )
            for whole in (shape[:3], (shape, halo)[source][:3])
        )
        stored = [*box[:2], 1 if constant else box[2], *(n,) * kind]
        stored[-1] *= gap
        values = torch.from_numpy(random.standard_normal(stored)).to(dtype)[..., ::gap]
        values = values.mT if kind == FULL_KIND and source else values
        yield Term(values.expand(*box, *(n,) * kind), target, source, origin)


@pytest.mark.parametrize(
    ("n", "lengths", "dtype"),
    [
        (1, [1, 3, 37, 4200], torch.float64),
        (2, [2, 35], torch.float32),
        (5, [1, 7, 50], torch.float64),
        (7, [19], torch.float32),
        (11, [4], torch.float64),
        (19, [1, 230], torch.float64),
    ],
)
def test_it_is_the_sum_of_its_terms(n, lengths, dtype):
    random = np.random.default_rng(n)
    for nx in lengths:
        shapes = (3, 4, nx, n), (2, 5, nx // 2 + 1, n)
        sources = [torch.from_numpy(random.standard_normal(shape)).to(dtype) for shape in shapes]
        terms = list(random_terms(random, *shapes, dtype))
        expected = torch.zeros(shapes[0], dtype=torch.float64)
        for term in terms:
            blocks = promoted(term.coefficient, 3, FULL_KIND, n).double()
            x = sources[term.source][term.box(term.origin)].double()
            expected[term.box(term.target)] += (blocks @ x[..., None])[..., 0]
        guarded = torch.full((5, *shapes[0][1:]), torch.nan, dtype=dtype)
        StencilProduct(terms, shapes, guarded).multiply(sources, guarded[1:4])
        tolerance = 100 * torch.finfo(dtype).eps
        torch.testing.assert_close(guarded[1:4].double(), expected, rtol=tolerance, atol=tolerance)
        assert guarded[[0, 4]].isnan().all()


def test_an_infinite_coefficient_stays_in_its_box():
    x, out = torch.ones(2, 1, 1, 37, 1, dtype=torch.float64)
    term = Term(x.new_full((), torch.inf).expand(1, 1, 30), (0, 0, 3), 0, (0, 0, 0))
    StencilProduct([term], [x.shape], x).multiply([x], out)
    assert out.flatten().tolist() == [0] * 3 + [torch.inf] * 30 + [0] * 4


@pytest.mark.parametrize("shape", [(3, 7, 250, 5), (1, 1, 12000, 5)])
def test_threads_change_nothing(shape):
    x = torch.rand(shape, dtype=torch.float64)
    terms = list(random_terms(np.random.default_rng(0), shape, shape, x.dtype))
    product, results = StencilProduct(terms, [shape] * 2, x), torch.full((2, *shape), torch.nan)
    results, before = results.double(), torch.get_num_threads()
    try:
        for threads, out in zip((1, 4), results, strict=True):
            torch.set_num_threads(threads)
            product.multiply([x, x], out)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)

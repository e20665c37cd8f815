"""Accuracy on hard blocks, and what the functions say about bad ones and bad arguments."""

import pickle

import pytest
import scipy.linalg
import torch
from support.dense_cases import APPLIES, MAIN, as_tuple, assert_same, definite, random, shuffled
from support.launch import python

from petsctorch import kernels
from petsctorch.codegen.backends import forced

FACTORISATIONS = ["lu_factor", "inverse", "cholesky"]


def graded(n, dtype, symmetric=False):
    """Blocks with a condition number of 1 / (1000 eps), at scales that would overflow a square."""
    limits = torch.finfo(dtype)
    left, right = (torch.linalg.qr(random(300, n, n, seed=seed))[0] for seed in (1, 2))
    values = (1000 * limits.eps) ** torch.linspace(0, 1, n, dtype=torch.float64)
    scales = limits.max ** torch.linspace(-0.6, 0.6, 300, dtype=torch.float64)[:, None, None]
    return (scales * left * values @ (left if symmetric else right).mT).to(dtype)


def backward_error(a, x, b):
    a, x, b = a.double(), x.double(), b.double()
    size = [t.abs().amax((-2, -1)) for t in (a @ x - b, a, x, b)]
    return (size[0] / (size[1] * size[2] + size[3])).max()


def error_by_entry(a, x, b):
    """The componentwise backward error. A graded triangle's normwise one is noise far below eps."""
    a, x, b = a.double(), x.double(), b.double()
    return ((a @ x - b).abs() / (a.abs() @ x.abs() + b.abs())).max()


def by_lapack(routine, *stacks):
    arrays = zip(*(stack.numpy() for stack in stacks), strict=True)
    return torch.stack([torch.from_numpy(routine(*blocks)) for blocks in arrays])


def gesv(a, b):
    return scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)


def posv(a, b):
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(a, lower=True), b)


@pytest.mark.parametrize(
    ("n", "dtype"), [(5, torch.float64), (16, torch.float64), (3, torch.float32)], ids=str
)
def test_backward_error_is_lapacks(n, dtype):
    a, spd = graded(n, dtype), graded(n, dtype, symmetric=True)
    b, identity = random(300, n, 1, dtype=dtype), torch.eye(n, dtype=dtype).expand(300, n, n)
    lower = torch.linalg.qr(a.double())[1].mT.to(dtype)
    trsm = lambda a, b: scipy.linalg.solve_triangular(a, b, lower=True)  # noqa: E731
    for matrix, right, ours, theirs in [
        (a, b, kernels.lu_solve(*kernels.lu_factor(a), b), gesv),
        (a, identity, kernels.inverse(a), gesv),
        (spd, b, kernels.cholesky_solve(b, kernels.cholesky(spd)), posv),
    ]:
        reference = backward_error(matrix, by_lapack(theirs, matrix, right), right)
        assert backward_error(matrix, ours, right) <= 2 * reference
    ours, theirs = kernels.solve_triangular(lower, b, upper=False), by_lapack(trsm, lower, b)
    assert error_by_entry(lower, ours, b) <= 2 * error_by_entry(lower, theirs, b)


@pytest.mark.parametrize("n", [2, 5, 9])
def test_blocks_that_need_pivoting(n):
    a = random(50, n, n) * (1 - torch.eye(n))
    a[25:, 0, 0] = 1e-20
    lu, pivots = kernels.lu_factor(a)
    assert torch.equal(pivots, torch.linalg.lu_factor(a)[1])
    b = random(50, n, 1)
    assert backward_error(a, kernels.lu_solve(lu, pivots, b), b) < 1e-15


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_singular_blocks_are_named_and_spoil_no_others(name, backend):
    a = definite((3, 4), 3)
    expected = as_tuple(getattr(kernels, name)(a))[0]
    a[0, 2], a[2, 1, 1], a[2, 1, :, 1] = 0, 0, 0
    with forced(backend):
        with pytest.raises(
            torch.linalg.LinAlgError, match=r"2 blocks.*\(0, 2\), \(2, 1\)"
        ) as caught:
            getattr(kernels, name)(a)
        values, *_, info = getattr(kernels, name + "_ex")(a)
    assert pickle.loads(pickle.dumps(caught.value)).indices == [(0, 2), (2, 1)]
    assert info.flatten().tolist() == [0, 0, 1, 0, 0, 0, 0, 0, 0, 2, 0, 0]
    assert_same(values[info == 0], expected[info == 0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    ("n", "dtype"),
    [
        *((n, torch.float64) for n in (3, 9, 34)),
        *((n, torch.complex128) for n in (1, 3, 13)),
        (33, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_a_non_finite_entry_is_found_anywhere(name, n, dtype, value):
    # Zeros are the hard case, since BLAS may skip them.
    places = [(i, j) for i in range(n) for j in range(n) if name != "cholesky" or i >= j]
    a = torch.eye(n, dtype=dtype).repeat(2 * len(places), 1, 1)
    bad = list(range(0, len(a), 2))
    a[(bad, *zip(*places, strict=True))] = value
    with pytest.raises(kernels.SingularBlockError, match="not finite") as caught:
        getattr(kernels, name)(a)
    assert caught.value.indices == bad


@pytest.mark.parametrize("name", FACTORISATIONS)
def test_a_non_finite_entry_is_found_in_results_with_gaps(name):
    a = definite((40,), 3, torch.complex128)
    a[37, 1, 1] = torch.inf
    function = getattr(kernels, name + "_ex")
    spaced = tuple(torch.stack([value, value], 1)[:, 0] for value in function(a))
    spaced[-1].zero_()
    assert function(a, out=spaced)[-1].nonzero().tolist() == [[37]]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_an_inverse_that_overflows_is_reported(backend):
    a = definite((3,), 3)
    a[1] = torch.tensor([[1, 0, 0], [0, 1e-200, 1], [0, 0, 1e-200]], dtype=a.dtype)
    with forced(backend), pytest.raises(kernels.SingularBlockError, match="block 1 is"):
        kernels.inverse(a)


def test_an_indefinite_block_has_no_cholesky_factor():
    with pytest.raises(kernels.SingularBlockError, match="the block is not positive definite"):
        kernels.cholesky(-definite((), 3))


def test_triangular_blocks_are_checked_on_request():
    a, b = definite((6,), 3), random(6, 3, 2)
    a[1, 2, 2], a[4, 2, 0], a[5, 0, 2] = 0, torch.nan, torch.nan
    finite = kernels.solve_triangular(a, b, upper=False).isfinite().all((1, 2))
    assert finite.tolist() == [True, False, True, True, False, True]
    for upper, indices in [(False, [1, 4]), (True, [1, 5])]:
        with pytest.raises(kernels.SingularBlockError) as caught:
            kernels.solve_triangular(a, b, upper=upper, check_errors=True)
        assert caught.value.indices == indices


@pytest.mark.parametrize("pivot", [0, 4, -(2**31)])
def test_wild_pivots_are_refused(pivot):
    lu, pivots = kernels.lu_factor(shuffled((9,), 3))
    pivots[8, 1] = pivot
    with pytest.raises(ValueError, match="pivots are not lu_factor's"):
        kernels.lu_solve(lu, pivots, random(9, 3, 2))


@pytest.mark.parametrize("case", APPLIES, ids=str)
@pytest.mark.parametrize("shape", [(4, 2, 1), (5, 3, 1), (3,)])
def test_shape_errors_state_both_shapes(case, shape):
    tensors = list(case.inputs((4,), 3))
    tensors[0 if case.name == "cholesky_solve" else -1] = random(*shape)
    with pytest.raises(ValueError, match=case.name) as caught:
        case.ours(*tensors)
    assert f"(4, 3, 3) and {shape}" in str(caught.value)


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_wrong_kinds_of_tensor(case):
    first, *rest = case.inputs((4,), 3)
    for wrong, words in [
        (first.long(), "int64"),
        (first.half(), "float16"),
        (first.numpy(), "ndarray"),
        (first.to_sparse(), "sparse"),
    ]:
        with pytest.raises(TypeError, match=words):
            case.ours(wrong, *rest)


def test_other_bad_arguments():
    a, b = definite((4,), 3), random(4, 2, 3)
    lu, pivots = kernels.lu_factor(a)
    right = {"upper": True, "left": False}
    for error, words, call in [
        (ValueError, r"square.*\(4, 2, 3\)", lambda: kernels.lu_factor(b)),
        (TypeError, "float64 and torch.float32", lambda: kernels.bmm(a, a.float())),
        (ValueError, "cpu and meta", lambda: kernels.bmm(a, a.to("meta"))),
        (TypeError, "int64", lambda: kernels.lu_solve(lu, pivots.long(), a)),
        (ValueError, r"\(4, 3, 3\) and \(2, 3\)", lambda: kernels.lu_solve(lu, pivots[:2], a)),
        (ValueError, r"\(4, 2, 3\).*\(4, 3, 3\)", lambda: kernels.inverse(a, out=b)),
        (
            ValueError,
            r"\(4, 3, 3\).*\(4, 2, 3\)",
            lambda: kernels.solve_triangular(a, b, **right, out=lu),
        ),
        (TypeError, "float32", lambda: kernels.inverse(a, out=a.float())),
        (ValueError, "expanded", lambda: kernels.inverse(a, out=lu[0].expand(4, 3, 3))),
        (TypeError, "tuple of 2", lambda: kernels.lu_factor(a, out=lu)),
        (ValueError, "square", lambda: torch.ops.petsctorch.lu_factor(b, True)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_large_blocks_on_two_threads():
    # torch.linalg.inv hangs on these inside MKL, so they get a process with a time limit.
    python(
        """if True:
        import torch
        from petsctorch import kernels
        torch.set_num_threads(2)
        torch.manual_seed(0)
        for n in (149, 150, 160):
            for dtype in (torch.float64, torch.complex128, torch.float32):
                a = torch.randn(2, n, n, dtype=dtype) + 30 * torch.eye(n).flip(0)
                identity = torch.eye(n, dtype=dtype)
                for x in kernels.inverse(a), kernels.lu_solve(*kernels.lu_factor(a), identity):
                    assert (a @ x - identity).abs().max() < 100 * torch.finfo(dtype).eps
        """,
        timeout=60,
    )

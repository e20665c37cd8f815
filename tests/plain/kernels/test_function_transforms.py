"""The functions under autograd, vmap, torch.func and torch.compile."""

import importlib

import pytest
import torch
from support.dense_cases import APPLIES, EVERY, MAIN, as_tuple, assert_same, definite, random

from petsctorch import kernels
from petsctorch.kernels import interception


def differentiable(case, dtype, function=None):
    """Return the case as a function of its floating tensors, and those, with broadcast blocks."""
    tensors = case.inputs((2, 1), 3, dtype, b_batch=(2,))

    def call(*floats):
        waiting = iter(floats)
        arguments = [t if t.dtype == torch.int32 else next(waiting) for t in tensors]
        if case.name == "cholesky":
            arguments = [(arguments[0] + arguments[0].mH) / 2]
        return as_tuple((function or case.ours)(*arguments))[0]

    return call, [t.clone().requires_grad_() for t in tensors if t.dtype != torch.int32]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_gradcheck(case, dtype):
    call, floats = differentiable(case, dtype)
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(
        call, floats, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(call, floats, fast_mode=True)


@pytest.mark.parametrize("case", [case for case in EVERY if case.name == "cholesky"], ids=str)
def test_cholesky_gradient_is_torchs(case):
    a, weights = definite((4,), 3, torch.complex128).requires_grad_(), random(4, 3, 3)
    gradients = [
        torch.autograd.grad((f(a) * weights).abs().sum(), a)[0] for f in (case.ours, case.expected)
    ]
    assert_same(*gradients)


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_jacobians_by_torch_func(case):
    call, floats = differentiable(case, torch.float64)
    expected = torch.autograd.functional.jacobian(call, tuple(floats))
    every = tuple(range(len(floats)))
    assert_same(torch.func.jacrev(call, every)(*floats), expected)
    assert_same(torch.func.jacfwd(call, every)(*floats), expected)


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_vmap(case):
    tensors = case.inputs((4, 5), 3)
    expected = case.expected(*tensors)
    assert_same(torch.vmap(torch.vmap(case.ours))(*tensors), expected)
    assert_same(torch.vmap(case.ours, in_dims=1, out_dims=1)(*tensors), expected)


@pytest.mark.parametrize("case", APPLIES, ids=str)
def test_vmap_over_one_argument_of_lower_rank(case):
    tensors = list(case.inputs((4,), 3, b_batch=(5,)))
    place = 0 if case.name == "cholesky_solve" else len(tensors) - 1
    in_dims = tuple(0 if i == place else None for i in range(len(tensors)))
    found = torch.vmap(case.ours, in_dims)(*tensors)
    tensors[place] = tensors[place][:, None]
    assert_same(found, case.expected(*tensors))


def operator_samples():
    a, b = definite((5,), 3).requires_grad_(), random(2, 1, 3, 2).requires_grad_()
    lu, pivots = torch.linalg.lu_factor(a.detach())
    return {
        "solve_triangular": (a, b, True, False),
        "lu_factor": (a, True),
        "lu_solve": (lu.requires_grad_(), pivots, b, False),
        "inverse": (a, True),
        "cholesky": (a, True),
        "cholesky_solve": (a, b),
        "bmm": (a, b),
    }


@pytest.mark.parametrize("name", operator_samples())
def test_opcheck(name):
    getattr(kernels, name)
    results = torch.library.opcheck(getattr(torch.ops.petsctorch, name), operator_samples()[name])
    assert set(results.values()) == {"SUCCESS"}


def chain(a, b):
    x = kernels.lu_solve(*kernels.lu_factor(a), b)
    x = kernels.cholesky_solve(x, kernels.cholesky(a, upper=True), upper=True)
    x = kernels.solve_triangular(a, x.mT, upper=True, left=False).mT
    return kernels.bmm(kernels.inverse(a), x)


def test_compiles_to_one_graph_for_any_batch_and_differentiates():
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (5, 7):
        tensors = definite((count,), 3).requires_grad_(), random(count, 3, 2).requires_grad_()
        found, expected = compiled(*tensors), chain(*tensors)
        assert_same(found, expected)
        assert_same(*(torch.autograd.grad(x.sum(), tensors) for x in (found, expected)))


def test_compiles_with_out_and_still_reports_blocks():
    def invert(a, b, out):
        kernels.solve_triangular(a, b, upper=True, left=False, out=out)
        return kernels.inverse(a)

    compiled = torch.compile(invert, fullgraph=True, backend="aot_eager")
    a, b, out = definite((5,), 3), random(5, 2, 3), torch.zeros(5, 2, 3, dtype=torch.float64)
    assert_same(compiled(a, b, out), torch.linalg.inv(a))
    assert_same(out, torch.linalg.solve_triangular(a, b, upper=True, left=False))
    a[3] = 0
    with pytest.raises(kernels.SingularBlockError, match="block 3 "):
        compiled(a, b, out)


def test_autograd_notices_a_write_through_out():
    weights, saved = random(5, 3, 3).requires_grad_(), random(5, 3, 3)
    loss = (weights * saved).sum()
    kernels.inverse(definite((5,), 3), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="out= does not support automatic differentiation"):
        kernels.inverse(weights, out=saved)


def test_meta_tensors_and_inference_mode():
    a = definite((5,), 3)
    assert kernels.inverse(a.to("meta")).stride() == kernels.inverse(a).stride() == (9, 1, 3)
    with torch.inference_mode():
        assert_same(kernels.inverse(a, out=torch.empty_like(a)), torch.linalg.inv(a))


@pytest.fixture(params=["_dispatch_keys", "_parse_dispatch_key"])
def private_name_is_missing(request):
    """It is gone while the kernels look for it, and back for torch's own use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch._C, request.param)
        importlib.reload(interception)
    # Any use of torch's private parts would now fail.
    interception._C = interception.forward_ad = None
    yield
    importlib.reload(interception)


def test_a_torch_that_lacks_a_private_name_gets_the_public_routes(private_name_is_missing):
    a, b = definite((5,), 3), random(5, 3, 3, dtype=torch.complex128).conj().imag
    expected, out = torch.linalg.solve(a, b), torch.empty_like(a)
    assert_same(kernels.lu_solve(*kernels.lu_factor(a), b), expected)
    assert kernels.bmm(kernels.inverse(a), b, out=out) is out
    assert_same(out, expected)
    assert_same(torch.vmap(chain)(a, b), chain(a, b))
    assert_same(*(torch.func.jacfwd(f)(a) for f in (kernels.inverse, torch.linalg.inv)))
    assert_same(*(torch.func.jacrev(f)(a) for f in (kernels.inverse, torch.linalg.inv)))
    assert_same(torch.vmap(kernels.BlockDiagonal(a).solve, -1, -1)(b), expected)
    assert_same(kernels.BlockDiagonal(a).solve(b), expected)
    a[3] = 0
    with pytest.raises(kernels.SingularBlockError, match="block 3 "):
        kernels.inverse(a)

"""A batch is shared among torch's threads, and callers' own threads share no scratch."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.dense_cases import assert_same, shuffled

from petsctorch import kernels
from petsctorch.bench._dense import on_threads
from petsctorch.codegen.backends import forced
from petsctorch.codegen.cpu import threads

PLENTY = 1 << 30


@pytest.fixture(params=["torch's team", "new threads"])
def runner(request, monkeypatch):
    if request.param == "new threads":
        monkeypatch.setattr(threads, "_team_runner", lambda: threads._run_on_new_threads)


def shares_and_threads(count, work, expected):
    shares, meeting = [], threading.Barrier(expected, timeout=30)

    def kernel(start, stop):
        meeting.wait()
        shares.append((start, stop, threading.get_ident()))

    threads.run_split(kernel, count, work)
    return sorted(share[:2] for share in shares), len({share[2] for share in shares})


def test_the_thread_count_is_followed(runner):
    for count, shares in [(3, [(0, 3), (3, 6), (6, 10)]), (1, [(0, 10)]), (2, [(0, 5), (5, 10)])]:
        with on_threads(count):
            assert shares_and_threads(10, PLENTY, count) == (shares, count)


def test_little_work_stays_on_one_thread():
    with on_threads(2):
        assert shares_and_threads(10, 1000, 1) == ([(0, 10)], 1)
        assert shares_and_threads(1, PLENTY, 1) == ([(0, 1)], 1)


def test_an_error_in_any_share_reaches_the_caller(runner):
    with on_threads(2), pytest.raises(ZeroDivisionError):
        threads.run_split(lambda start, stop: 1 / (10 - stop), 10, PLENTY)


def test_python_threads_may_call_at_once():
    stacks = [shuffled((20_000 + extra,), 3) for extra in range(3)]
    with on_threads(2), ThreadPoolExecutor(3) as pool:
        for stack, inverses in zip(stacks, pool.map(kernels.inverse, stacks), strict=True):
            assert_same(inverses, torch.linalg.inv(stack))


def assert_same_from_threads(call, arguments, repeats):
    """The first calls come at once too, so they also race to compile and to make plans."""
    meeting = threading.Barrier(len(arguments), timeout=120)

    def repeat(argument):
        results = []
        for _ in range(repeats):
            meeting.wait()
            results.append(call(argument))
        return results

    with ThreadPoolExecutor(len(arguments)) as pool:
        found = list(pool.map(repeat, arguments))
    for argument, results in zip(arguments, found, strict=True):
        alone = call(argument)
        for result in results:
            torch.testing.assert_close(result, alone, rtol=1e-12, atol=1e-12)


def tridiagonal(**options):
    return lambda blocks: kernels.BlockTridiagonal(-1.0, blocks, -2.0, **options)


OPERATORS = {
    "diagonal": kernels.BlockDiagonal,
    "narrow inverses": functools.partial(kernels.BlockDiagonal, factor="inverse", precision="half"),
    "low rank": lambda b: kernels.LowRankBlockDiagonal(b, b[..., 0] * 1e-3, b, diagonal=9.0),
    "open lines": tridiagonal(),
    "periodic lines": tridiagonal(periodic=True),
}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", OPERATORS)
def test_python_threads_may_share_an_operator(name, backend):
    torch.manual_seed(0)
    blocks = torch.rand(150, 20, 3, 3, dtype=torch.float64) + 6 * torch.eye(3)
    with forced(backend):
        operator = OPERATORS[name](blocks)

        def everything(x):
            applies = operator.solve, operator.multiply
            return [apply(x, transpose=flag) for apply in applies for flag in (False, True)]

        assert_same_from_threads(everything, list(torch.randn(3, 9000, dtype=torch.float64)), 10)


def test_python_threads_may_call_every_function_on_one_layout():
    torch.manual_seed(0)

    def everything(a):
        b, factors, lower = a[..., :1], kernels.lu_factor(a), kernels.cholesky(a @ a.mT)
        return [
            kernels.inverse(a),
            kernels.lu_solve(*factors, b),
            kernels.cholesky_solve(b, lower),
            kernels.solve_triangular(a, b, upper=False),
            kernels.bmm(a, b),
            kernels.map_batches(kernels.inverse, a, out=torch.empty_like(a), budget=1 << 20),
        ]

    stacks = torch.rand(3, 5000, 3, 3, dtype=torch.float64) + 4 * torch.eye(3)
    assert_same_from_threads(everything, list(stacks), 5)

"""A batch is shared among as many threads as torch has."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.dense_cases import assert_same, shuffled

from petsctorch import kernels
from petsctorch.bench._dense import on_threads
from petsctorch.kernels._cpu import threads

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

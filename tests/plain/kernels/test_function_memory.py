"""The memory estimate, and the budget of map_batches, against the measured peak."""

import json
import sys
from functools import partial

import pytest
import torch
from support.dense_cases import EVERY, as_tuple, definite, random
from support.launch import python

from petsctorch import kernels


def in_a_new_process(expression, **options):
    if sys.platform != "linux":
        pytest.skip("only Linux can reset the peak of resident memory")
    code = f"""if True:
        import json
        from petsctorch.bench.kernel_memory import estimates, over_budget
        print(json.dumps({expression}))
        """
    return json.loads(python(code, **options).stdout)


@pytest.fixture(scope="module")
def measured():
    stacks = "[over_budget(16), over_budget(16, fortran_order=True)]"
    return in_a_new_process(f"dict(stacks={stacks}, calls=estimates(32, with_torch=False))")


def test_estimates_match_the_peak_when_the_allocator_keeps_nothing():
    # By default, glibc's heap keeps a few MiB of freed scratch, and more on some runs than others.
    keep_nothing = {"MALLOC_MMAP_THRESHOLD_": 1 << 17}
    rows = in_a_new_process("estimates(32, with_torch=False)", env=keep_nothing)
    assert len(rows) == 9
    for row in rows:
        assert row["estimated"] == pytest.approx(row["measured"], rel=0.03), row


def test_nothing_is_expanded_or_copied_whole(measured):
    for row in measured["calls"]:
        assert row["measured"] < 1.5 * row["output"], row


def test_a_stack_ten_times_the_budget_stays_inside_it(measured):
    for row in measured["stacks"]:
        assert row["stack"] == 10 * row["budget"]
        assert row["peak"] <= row["budget"], row
        assert row["error"] < 1e-15


@pytest.mark.parametrize("n", [3, 40])
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_estimate_counts_inputs_and_results_also_from_meta_tensors(case, n):
    tensors = case.inputs((6,), n)
    function = partial(getattr(kernels, case.name), **case.options)
    estimate = kernels.estimate_memory(function, *tensors)
    assert estimate.inputs == sum(tensor.nbytes for tensor in tensors)
    assert estimate.output == sum(value.nbytes for value in as_tuple(case.expected(*tensors)))
    assert kernels.estimate_memory(function, *(t.to("meta") for t in tensors)) == estimate


def test_estimate_follows_out_and_touches_nothing():
    a, b = definite((6,), 3), random(6, 3, 3)
    before, empty = b.clone(), torch.empty(0, dtype=b.dtype)
    in_place = kernels.estimate_memory(kernels.solve_triangular, a, b, upper=True, out=b)
    assert in_place == kernels.MemoryEstimate(2 * a.nbytes, 0, 0, 0)
    assert kernels.estimate_memory(kernels.bmm, a, b, out=b).hidden_copies == b.nbytes
    assert kernels.estimate_memory(kernels.bmm, a[0].expand(6, 3, 3), b).inputs == 7 * 72
    kernels.estimate_memory(kernels.solve_triangular, a, b, upper=True, left=False, out=empty)
    assert torch.equal(b, before)
    assert empty.shape == (0,)


def test_estimate_refuses_what_it_cannot_know():
    with pytest.raises(TypeError, match=r"function of petsctorch\.kernels"):
        kernels.estimate_memory(torch.linalg.inv, definite((6,), 3))
    with pytest.raises(ValueError, match="square"):
        kernels.estimate_memory(kernels.inverse, random(6, 3, 2))

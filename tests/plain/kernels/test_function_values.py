"""The functions give torch's values, on every back end, layout and batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.dense_cases import APPLIES, EVERY, MAIN, as_tuple, assert_same, definite, random

from petsctorch import kernels
from petsctorch.codegen.backends import forced


@pytest.fixture(params=["cpu", "torch"])
def backend(request):
    with forced(request.param):
        yield


def padded(tensor):
    """The same values with gaps in every dimension, and the buffer that holds them."""
    buffer = tensor.new_full([2 * length + 1 for length in tensor.shape], 7)
    return buffer[(slice(1, None, 2),) * tensor.dim()].copy_(tensor), buffer


def batch_last(tensor):
    return tensor.movedim(0, -1).contiguous().movedim(-1, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_every_option(case, dtype, backend):
    tensors = case.inputs((11,), 3, dtype)
    before = [tensor.clone() for tensor in tensors]
    assert_same(case.ours(*tensors), case.expected(*tensors))
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize(
    ("n", "dtype"),
    [
        *((n, torch.float64) for n in (1, 2, 5, 8, 9, 16, 40)),
        *((n, torch.float32) for n in (3, 10)),
        (3, torch.complex64),
    ],
    ids=str,
)
@pytest.mark.parametrize("case", MAIN, ids=str)
def test_sizes_and_dtypes(case, n, dtype):
    tensors = case.inputs((19,), n, dtype, columns=1)
    assert_same(case.ours(*tensors), case.expected(*tensors))


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_every_remainder_of_the_lanes(case):
    for batch in [(), *((count,) for count in range(1, 10))]:
        tensors = case.inputs(batch, 3)
        assert_same(case.ours(*tensors), case.expected(*tensors))


@pytest.mark.parametrize("n", [3, 9])
@pytest.mark.parametrize("case", MAIN, ids=str)
def test_any_strides_in_and_out(case, n, backend):
    tensors = case.inputs((5, 3), n)
    expected = as_tuple(case.expected(*tensors))
    assert_same(case.ours(*map(batch_last, tensors)), expected)
    outs, buffers = zip(*(padded(torch.zeros_like(value)) for value in expected), strict=True)
    found = case.ours(*(padded(t)[0] for t in tensors), out=outs if outs[1:] else outs[0])
    assert all(value is out for value, out in zip(as_tuple(found), outs, strict=True))
    assert_same(found, expected)
    for out, buffer in zip(outs, buffers, strict=True):
        out.fill_(7)
        assert (buffer == 7).all()


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_large_strided_stacks_go_piece_by_piece(case):
    tensors = [batch_last(tensor) for tensor in case.inputs((3, 70), 40)]
    assert_same(case.ours(*tensors), case.expected(*tensors))


@pytest.mark.parametrize("case", APPLIES, ids=str)
@given(
    dims=st.lists(st.tuples(st.integers(1, 6), st.booleans(), st.booleans()), max_size=3),
    name=st.sampled_from(["cpu", "torch"]),
)
def test_batches_broadcast(case, dims, name):
    first = [length if keep else 1 for length, keep, _ in dims]
    second = [length if keep else 1 for length, _, keep in dims]
    tensors = case.inputs(first[first[:1] == [1] :], 3, b_batch=second)
    with forced(name):
        assert_same(case.ours(*tensors), case.expected(*tensors))


@pytest.mark.parametrize(("batch", "b_batch"), [((), (3000,)), ((3, 1), (900,)), ((4,), (700, 1))])
@pytest.mark.parametrize("case", APPLIES, ids=str)
def test_large_broadcasts_are_folded(case, batch, b_batch):
    tensors = case.inputs(batch, 34, b_batch=b_batch)
    expected = case.expected(*tensors)
    assert_same(case.ours(*tensors), expected)
    cores = [t.shape[-1 - t.is_floating_point() :] for t in tensors]
    expanded = [t.expand(*expected.shape[:-2], *c) for t, c in zip(tensors, cores, strict=True)]
    assert_same(case.ours(*expanded), expected)


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_every_argument_may_be_expanded(case):
    tensors = [t.expand(5, *t.shape) for t in case.inputs((), 34)]
    assert_same(case.ours(*tensors), case.expected(*tensors))


@pytest.mark.parametrize("case", APPLIES, ids=str)
@pytest.mark.parametrize("columns", [7, 500])
def test_many_right_hand_sides(case, columns):
    tensors = case.inputs((6,), 3, columns=columns)
    assert_same(case.ours(*tensors), case.expected(*tensors))


@pytest.mark.parametrize(
    ("batch", "n", "columns"), [((0,), 3, 2), ((2, 0), 3, 2), ((2,), 0, 2), ((2,), 3, 0)]
)
@pytest.mark.parametrize("case", MAIN, ids=str)
def test_empty(case, batch, n, columns):
    tensors = case.inputs(batch, n, columns=columns)
    assert_same(case.ours(*tensors), case.expected(*tensors))


def test_rectangular_transposed_and_empty_products(backend):
    a, b = random(9, 2, 5), random(9, 5, 3, seed=1)
    assert_same(kernels.bmm(a, b), a @ b)
    assert_same(kernels.bmm(b.mT, a.mT), (a @ b).mT)
    assert_same(kernels.bmm(a[..., :0], b[:, :0]), torch.zeros(9, 2, 3, dtype=a.dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("case", EVERY, ids=str)
def test_out_may_be_an_input(case, dtype, backend):
    tensors = case.inputs((11,), 3, dtype)
    expected = as_tuple(case.expected(*tensors))
    target = tensors[0 if case.name == "cholesky_solve" else -1]
    out = (target, torch.empty(0, dtype=torch.int32)) if case.name == "lu_factor" else target
    case.ours(*tensors, out=out)
    assert_same(out, expected)


def test_out_may_overlap_the_inputs_in_any_way(backend):
    a, rows = definite((12,), 3), random(13, 3, 3)
    expected = torch.linalg.solve_triangular(a, rows[:12], upper=False)
    assert_same(kernels.solve_triangular(a, rows[:12], upper=False, out=rows[1:]), expected)
    expected = torch.linalg.solve_triangular(a, a, upper=False)
    assert_same(kernels.solve_triangular(a, a, upper=False, out=a), expected)
    expected = torch.linalg.inv(rows)
    assert_same(kernels.inverse(rows, out=rows.mT), expected)


@pytest.mark.parametrize("upper", [False, True])
def test_only_the_named_triangle_is_read(upper, backend):
    a, b = definite((11,), 3), random(11, 3, 2)
    poison = torch.full_like(a, torch.nan)
    outside = poison.tril(-1) if upper else poison.triu(1)
    factor = torch.linalg.cholesky(a, upper=upper)
    assert_same(kernels.cholesky(a + outside, upper=upper), factor)
    assert_same(kernels.cholesky_solve(b, factor + outside, upper), torch.linalg.solve(a, b))
    options = {"upper": upper, "unitriangular": True}
    unread = poison.tril() if upper else poison.triu()
    assert_same(
        kernels.solve_triangular(a + unread, b, check_errors=True, **options),
        torch.linalg.solve_triangular(a, b, **options),
    )


def test_lazily_negated_and_conjugated_tensors():
    a, z = definite((5,), 3), random(5, 3, 3, dtype=torch.complex128)
    assert z.conj().imag.is_neg()
    assert_same(kernels.bmm(a, z.conj().imag), -(a @ z.imag))
    assert_same(kernels.inverse(z.conj()), torch.linalg.inv(z).conj())
    assert not kernels.bmm(a, torch._efficientzerotensor((5, 3, 3), dtype=a.dtype)).any()


def test_offsets_beyond_32_bits():
    # Only the pages that are touched exist.
    a = torch.empty_strided((2, 3, 3), (2**31 + 8, 3, 1), dtype=torch.float32)
    a.copy_(definite((2,), 3, torch.float32))
    assert_same(kernels.inverse(a), torch.linalg.inv(a.contiguous()))


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_threads_do_not_change_the_result(case):
    tensors = case.inputs((30_001,), 3)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(as_tuple(case.ours(*tensors)))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
    assert_same(results[0], case.expected(*tensors))


@pytest.mark.parametrize("n", [5, 16, 40])
def test_a_block_gets_the_same_in_a_large_stack_and_in_any_call(n):
    generator, count = torch.Generator().manual_seed(n), (1 << 19) // n**2 + 3
    a = torch.rand(count, n, n, dtype=torch.float64, generator=generator) + n * torch.eye(n)
    b = torch.rand(count, n, 1, dtype=torch.float64, generator=generator)
    found = kernels.solve_triangular(a, b, upper=False)
    torch.testing.assert_close(a.tril() @ found, b, rtol=1e-13, atol=1e-14)
    last = kernels.solve_triangular(a[-7:], b[-7:], upper=False, out=torch.empty_like(b[-7:]))
    torch.testing.assert_close(found[-7:], last, rtol=0, atol=0 if n <= 32 else 1e-16)

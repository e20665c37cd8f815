"""map_batches on tensors, arrays and files. Its budget is measured in test_function_memory."""

import io
import re
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.damage import damaged, memory_capped
from support.dense_cases import assert_same, definite, random, shuffled

from petsctorch import kernels
from petsctorch.kernels.batches._stacks import Stack

A = shuffled((50,), 3)
invert = partial(kernels.map_batches, kernels.inverse, budget=5000)


@given(count=st.integers(0, 50), budget=st.integers(144, 20_000))
def test_any_count_and_budget(count, budget):
    out, reports = np.zeros((count, 3, 3)), []
    found = invert(A[:count], out=out, budget=budget, progress=lambda *now: reports.append(now))
    assert found is out
    assert_same(torch.from_numpy(out), torch.linalg.inv(A[:count]))
    assert (reports[0], reports[-1]) == ((0, count), (count, count))
    assert all(0 < step * 144 <= budget for step in np.diff([done for done, _ in reports]))


@pytest.mark.parametrize(
    "stored", [np.asarray, np.asfortranarray, lambda a: a.astype(">f8")], ids=["C", "F", "big"]
)
def test_files_as_numpy_saves_them_also_in_place(stored, tmp_path):
    source, target = tmp_path / "my blöcks.npy", tmp_path / "out.npy"
    np.save(source, stored(A.numpy()))
    np.save(target, np.zeros(A.shape))
    invert(str(source), out=target)
    invert(source, out=source)
    for path in (source, target):
        assert_same(torch.from_numpy(np.load(path).astype(float)), torch.linalg.inv(A))


def test_changes_to_a_private_mapping_are_kept(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(A.shape))
    private = np.load(tmp_path / "a.npy", mmap_mode="c")
    private[...] = A.numpy()
    invert(private[::-1], out=private[::-1])
    assert_same(torch.from_numpy(np.array(private)), torch.linalg.inv(A))


def test_several_stacks_and_results_and_a_shared_block(capsys):
    lu, pivots = torch.empty_like(A), np.empty((50, 3), np.int32)
    kernels.map_batches(kernels.lu_factor, A, out=(lu, pivots), budget=5000, progress=True)
    assert "100%" in capsys.readouterr().err
    b, x = random(1, 3, 2), torch.empty(50, 3, 2, dtype=A.dtype)
    kernels.map_batches(kernels.lu_solve, lu, pivots, b, out=x, budget=5000, device="cpu")
    assert_same(x, torch.linalg.solve(A, b))


@pytest.mark.parametrize("allocate", [torch.empty, np.empty], ids=["torch", "numpy"])
def test_running_out_of_memory_halves_the_batch_and_loses_nothing(allocate):
    stack, lengths = A.clone(), []

    def hungry(blocks):
        lengths.append(len(blocks))
        if len(lengths) > 1 and len(blocks) > 5:
            allocate(2**58)
        return kernels.inverse(blocks)

    kernels.map_batches(hungry, stack, out=stack, budget=10_000)
    assert lengths == [20, 20, 10, *[5] * 6]
    assert_same(stack, torch.linalg.inv(A))
    with pytest.raises((MemoryError, RuntimeError), match="allocate"):
        kernels.map_batches(lambda blocks: allocate(2**58), A, out=stack, budget=10_000)


def test_a_singular_block_is_named_by_its_place_in_the_stack():
    stack = definite((50, 2), 3)
    stack[43, 1] = 0
    out = torch.zeros_like(stack)
    with pytest.raises(kernels.SingularBlockError, match=r"block \(43, 1\)"):
        invert(stack, out=out)
    assert_same(out[:40], torch.linalg.inv(stack[:40]))
    with pytest.raises(kernels.SingularBlockError, match="block 43 "):
        invert(stack[:, 1], out=out[:, 1])


def test_bad_arguments():
    out, frozen = np.zeros(A.shape), np.broadcast_to(0.0, A.shape)
    for error, words, arguments in [
        (ValueError, r"\(50, 3, 3\).*\(49, 3, 3\)", {"out": out[1:]}),
        (ValueError, r"\(\d+, 3, 3\).*\(50, 3, 1\)", {"out": out[..., :1]}),
        (TypeError, "float64.*float32", {"out": out.astype("f4")}),
        (TypeError, "torch lacks", {"out": out.astype(str)}),
        (TypeError, "not NoneType", {"out": None}),
        (ValueError, "1 results", {"out": (out, out)}),
        (ValueError, "read-only", {"out": frozen}),
        (ValueError, "144 bytes; got 143", {"out": out, "budget": 143}),
        (ValueError, "got nan", {"out": out, "budget": float("nan")}),
        (TypeError, "'1 GB'", {"out": out, "budget": "1 GB"}),
    ]:
        with pytest.raises(error, match=words):
            invert(A, **arguments)
    assert not out.any()


def test_damaged_files_are_named_and_left_alone(tmp_path):
    path = tmp_path / "bad.npy"
    np.save(path, A.numpy())
    whole = path.read_bytes()
    np.save(path, np.array([{}] * 50))
    for content in (
        path.read_bytes(),
        b"",
        b"1 2 3\n",
        whole[:-8],
        whole[:40],
        whole.replace(b")", b"(", 1),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.npy is not a whole \.npy file"):
            invert(A, out=path)
        assert path.read_bytes() == content


@pytest.mark.parametrize("version", [(1, 0), (2, 0)])
@pytest.mark.filterwarnings("ignore:.*(escape sequence|literal|alias|Python 2)")
def test_a_damaged_file_is_read_as_numpy_reads_it_or_is_named(version, tmp_path):
    path, whole = tmp_path / "damaged.npy", io.BytesIO()
    np.lib.format.write_array(whole, A[:2].numpy(), version)
    endless_header = b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + whole.getvalue()[12:]
    for content in [endless_header, *damaged(whole.getvalue(), 400)]:
        path.write_bytes(content)
        try:
            with memory_capped():
                read = Stack(path, "the stack").read(0, 2)
        except (ValueError, TypeError) as error:
            assert re.match(r".*damaged\.npy is not|the stack (has|needs)", str(error))
        else:
            np.testing.assert_array_equal(read, np.load(path)[:2])

"""Launch grids, the fall back on plain torch, and the benchmark's workloads."""

import sys
import warnings

import pytest
import torch
from support.families import FAMILIES
from support.gpu import operators, sparse
from support.gpu.placement import following_devices
from support.gpu.trial import Trial

from petsctorch import kernels
from petsctorch.bench import _gpu_workloads
from petsctorch.codegen import backends
from petsctorch.codegen.backends import forced
from petsctorch.codegen.triton.launch import Kernel, NotLaunched
from petsctorch.kernels.batches._transfers import Transfers
from petsctorch.kernels.block_diagonal._tiles import Tiles
from petsctorch.kernels.coefficients import Term
from petsctorch.kernels.dense._inverse import _INVERSE
from petsctorch.kernels.dense._triton.product import multiply_stacks
from petsctorch.kernels.ilu._rows import Pattern, Segment
from petsctorch.kernels.lines._pack import LinePack, Lines
from petsctorch.kernels.low_rank._tiles import LowRankTiles

pytestmark = pytest.mark.triton
META = torch.device("meta")


def empty(*shape, dtype=torch.float64):
    return torch.empty(shape, dtype=dtype, device=META)


@pytest.fixture
def unwarned(monkeypatch):
    monkeypatch.setattr(backends, "_warned", False)
    with forced("triton"):
        yield


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_its_twins_functions(name, unwarned):
    twin = FAMILIES[name].pick(empty(0).cdouble(), 1)
    own = {k for k, v in vars(twin).items() if getattr(v, "__module__", "") == twin.__name__}
    own |= {k for k, v in vars(twin).items() if hasattr(v, "scratch")}
    shared = {k for k in own if k[0] != "_"} & set(vars(FAMILIES[name].of("cpu")))
    assert shared
    assert shared <= set(vars(FAMILIES[name].pick(empty(0), 1)))


@pytest.mark.parametrize("n", [1, 8, 32])
def test_grids_at_a_hundred_million_blocks(n, unwarned, monkeypatch):
    grids, count = {}, 10**8
    monkeypatch.setattr(Kernel, "run", lambda kernel, size, *_: grids.update({kernel.name: size}))
    a, b, x = empty(count, n, n), empty(count, n, 4), empty(count * n, 4)
    index, info = empty(count // 8, 8, dtype=torch.int64), empty(count, dtype=torch.int32)

    def family(name):
        return FAMILIES[name].pick(a, min(n, FAMILIES[name].largest["triton"]))

    family("triangular").solve_triangular(a, b, b, False, False)
    family("inverse").inverse(a, a, info)
    family("lu").lu_solve(a, empty(count, n, dtype=torch.int32), b, b, False)
    family("cholesky").cholesky_solve(a, b, b)
    family("product").bmm(a, b, b)
    tiles = Tiles.empty("lu", n, count, 8, a.dtype, META)
    family("tiles").factor(a, tiles)
    family("tiles").apply(tiles, x, x, False)
    side = empty(count // 8, 1, n, 8)
    low_rank = LowRankTiles(count, index, index, side, side, side, None, None)
    family("low_rank").apply(low_rank, x, x, False, False)
    pack = LinePack.empty(Lines(count, 1, 1), index.view(-1), n, 2, False, a.dtype)
    family("lines").factor(pack, a, a, a, empty(count, 4 + 2 * pack.size), None)
    family("lines").solve(pack, x, x, False, None)
    field = empty(10**4, 10**4, 1, n)
    plan = family("stencil").prepare([Term(field, (0, 0, 0), 0, (0, 0, 0))], [field.shape])
    family("stencil").multiply(plan, [field], field)
    pattern = Pattern(empty(2, count + 1), index)
    plan = family("ilu").prepare(pattern, [Segment(0, count, a, (a, a))], [0, count], a.dtype)
    family("ilu").solve(plan, x[:, 0], x[:, 0], False)
    family("sparse_blocks").read(index, index, a, 0, a)
    assert len(grids) == 12
    assert all(count // 1024 <= size < 2**31 for size in grids.values()), grids


def test_a_grid_beyond_the_limit_is_not_launched():
    with pytest.raises(NotLaunched, match="2147483648 programs"):
        multiply_stacks(2**31, empty(0))


def assert_one_warning(words):
    trial = Trial("cpu", torch.float64, 3, 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(kernels.inverse(a := trial.shuffled(2, 7)), a.inverse())
        for check in (operators.block_factors, operators.low_rank, operators.lines, sparse.stencil):
            check(trial)
        trial.without_waiting = warnings.catch_warnings  # The plain twin plans on the host.
        sparse.sweeps(trial)
    ours = [str(w.message) for w in caught if "petsctorch" in str(w.message)]
    assert len(ours) == 1
    assert words in ours[0]


def test_plain_torch_runs_where_triton_fails(unwarned, monkeypatch):
    """Outside its interpreter, Triton really cannot launch on the host's tensors."""
    monkeypatch.setattr(_INVERSE, "_plans", {})
    assert_one_warning("factor_stack raised")


def test_plain_torch_runs_where_triton_is_missing(unwarned, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, Kernel.__module__)
    monkeypatch.setattr(backends, "_has_triton", backends._has_triton.__wrapped__)
    monkeypatch.setattr(_INVERSE, "_plans", {})
    assert_one_warning("petsctorch[gpu]")


def test_batches_that_arrive_late_as_a_gpus_do_are_all_stored(monkeypatch):
    monkeypatch.setattr(Transfers, "lag", 1)
    blocks, reports = Trial("cpu", torch.float64, 3, 50).shuffled(50), []
    options = {"budget": 5000, "progress": lambda done, _: reports.append(done)}
    stack = blocks.clone()
    kernels.map_batches(torch.linalg.inv, stack, out=stack, **options)
    torch.testing.assert_close(stack, blocks.inverse())
    assert reports == [0, 10, 20, 30, 40, 50]
    stack[43] = 0
    with forced("torch"), pytest.raises(kernels.SingularBlockError, match="block 43 "):
        kernels.map_batches(kernels.inverse, stack, out=stack, **options)
    torch.testing.assert_close(stack[:40], blocks[:40])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_batches_for_a_missing_gpu_are_refused_with_the_cause():
    stack = torch.ones(3)
    cause = "no GPU or driver" if torch.version.cuda else "built without CUDA"
    with pytest.raises(ValueError, match=cause):
        kernels.map_batches(torch.neg, stack, out=stack, budget=100, device="cuda")


def test_the_benchmark_compares_like_with_like_on_one_device(monkeypatch):
    host_generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda _: host_generator())
    with forced("torch"), following_devices():
        for name, build in _gpu_workloads.workloads(4, torch.device("cuda")).items():
            work = build()
            ours, theirs = (call().flatten() for call in (work.ours, work.stock or build().ours))
            assert (ours - theirs).norm() < 1e-4 * theirs.norm(), name

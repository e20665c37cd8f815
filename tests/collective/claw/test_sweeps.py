"""The sweeps against Clawpack's Fortran, and against themselves on other boxes and threads."""

import contextlib
import functools
import math

import pytest
import torch
from clawpack import pyclaw, riemann
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from support.sweeps import DATA, DELTA, DT, advanced, in_fortran_order, rough

from petsctorch.claw.riemann.acoustics import acoustics_by_impedance
from petsctorch.claw.riemann.shallow import shallow_bathymetry, shallow_roe_with_efix
from petsctorch.claw.sweeps import Classic, SharpClaw, Sweeps, fused, staged
from petsctorch.codegen.backends import forced

pytestmark = pytest.mark.skipif(MPI.COMM_WORLD.size > 1, reason="a sweep knows no ranks")

CELLS = {1: (43,), 2: (19, 11), 3: (11, 6, 7)}
# Ours, and the entries of q and of aux. The last of aux can serve as the capacity.
SOLVERS = {
    "acoustics_variable_1D": (acoustics_by_impedance, 2, 3),
    "shallow_bathymetry_fwave_1D": (shallow_bathymetry, 2, 2),
    "shallow_bathymetry_fwave_2D": (shallow_bathymetry, 3, 2),
    "shallow_roe_with_efix_2D": (shallow_roe_with_efix, 3, 1),
    "vc_acoustics_3D": (acoustics_by_impedance, 4, 3),
}
LINE, DAM, LAKE, SHALLOW, SOUND = SOLVERS


@functools.cache
def sweeps_of(name):
    return Sweeps(SOLVERS[name][0])


def state_of(name, method, cells=None):
    return rough(*SOLVERS[name][1:], cells or CELLS[int(name[-2])], method.num_ghost)


def by_fortran(name, method, q, aux, is_split):
    dim, is_sharp = q.ndim - 1, isinstance(method, SharpClaw)
    solver = getattr(pyclaw, f"{'Sharp' * is_sharp}ClawSolver{dim}D")(getattr(riemann, name))
    solver.num_eqn, solver.num_waves = len(q), 2 if "acoustics" in name else len(q)
    for setting, value in method._asdict().items():
        if hasattr(solver, setting):
            setattr(solver, setting, list(value) if setting == "limiters" else value)
    if dim > 1 and not is_sharp:
        solver.dimensional_split, solver.cfl_max, solver.cfl_desired = is_split, 0.5, 0.4
    cells = [size - 2 * method.num_ghost for size in q.shape[1:]]
    domain = pyclaw.Domain([0] * dim, [n * d for n, d in zip(cells, DELTA, strict=False)], cells)
    state = pyclaw.State(domain, len(q), len(aux))
    state.problem_data, state.index_capa = DATA, method.index_capa
    solver.all_bcs, solver._apply_bcs = pyclaw.BC.extrap, lambda state: None
    solver.setup(solution := pyclaw.Solution(state, domain))
    solver.qbc[...], solver.auxbc[...], solver.dt = q.numpy(), aux.numpy(), DT
    solver.cfl.set_global_max(0.0)
    result = solver.dq_hyperbolic(state) if is_sharp else solver.step_hyperbolic(solution)
    if is_sharp:  # Told of type 3, the Fortran forgets to free its arrays.
        solver.fmod.clawparams.lim_type = 2
    return torch.tensor(result if is_sharp else state.q), solver.cfl.get_cached_max()


def assert_as_fortran(name, method, is_split=False):
    q, aux = state_of(name, method)
    expected, expected_number = by_fortran(name, method, q, aux, is_split)
    found, number = advanced(sweeps_of(name), method, q, aux, is_split=is_split)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)
    assert float(number) == pytest.approx(expected_number, rel=1e-14)


COMPILED = [
    (LINE, Classic(limiters=(2, 3), index_capa=2), False),
    (SHALLOW, Classic(limiters=(4, 0, 5), num_ghost=3, index_capa=0), True),
    (SHALLOW, Classic(transverse_waves=2, index_capa=0), False),
    (SHALLOW, SharpClaw(), False),
    (SOUND, Classic(index_capa=2), True),
    (SOUND, Classic(transverse_waves=22, index_capa=2), False),
    (SOUND, SharpClaw(lim_type=3), False),
]


@pytest.mark.parametrize(("name", "method", "is_split"), COMPILED, ids=str)
def test_the_cpus_kernel_equals_the_fortran(name, method, is_split):
    assert_as_fortran(name, method, is_split)


@pytest.mark.parametrize(
    ("name", "method", "is_split"),
    [
        *((LINE, Classic(limiters=(number,)), False) for number in range(6)),
        (LINE, Classic(order=1, index_capa=2), False),
        (LINE, SharpClaw(), False),
        (DAM, Classic(fwave=True, index_capa=1), False),
        (DAM, SharpClaw(lim_type=3, fwave=True), False),
        (LAKE, Classic(fwave=True, limiters=(4,)), True),
        (SHALLOW, Classic(order=1), True),
        (SHALLOW, Classic(order=1, transverse_waves=2, index_capa=0), False),
        *((SHALLOW, Classic(transverse_waves=level, num_ghost=3), False) for level in (0, 1)),
        (SOUND, Classic(order=1, transverse_waves=11), False),
        (SOUND, Classic(num_ghost=3), True),
        *(
            (SOUND, Classic(transverse_waves=level, index_capa=2), False)
            for level in (0, 10, 11, 20, 21)
        ),
    ],
    ids=str,
)
def test_the_formulas_equal_the_fortran_in_every_setting(name, method, is_split, monkeypatch):
    monkeypatch.setitem(staged.CELLS_IN_A_SLAB, "cpu", 20)
    with forced("torch"):
        assert_as_fortran(name, method, is_split)


def test_sharpclaw_divides_by_each_cells_own_capacity():
    # Clawpack 5.14 takes that of the third cell below.
    q, aux = state_of(SHALLOW, SharpClaw())
    expected, _ = by_fortran(SHALLOW, SharpClaw(), q, aux, False)
    with forced("torch"):
        found, _ = advanced(sweeps_of(SHALLOW), SharpClaw(index_capa=0), q, aux)
    torch.testing.assert_close(found * aux[0, 3:-3, 3:-3], expected, rtol=0, atol=1e-14)


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


# Each is cut into tiles and slabs in another way. The Fortran stops on lines this long.
LARGE = {1: [(100_003,)], 2: [(4_500, 9), (700, 101), (5, 7_001)], 3: [(1_100, 3, 4), (30, 59, 55)]}


@pytest.mark.parametrize(("name", "method", "is_split"), COMPILED, ids=str)
@settings(max_examples=4)
@given(data=st.data())
def test_no_bit_depends_on_the_box_or_the_threads(name, method, is_split, data):
    ghost = method.num_ghost
    for cells in LARGE[int(name[-2])]:
        q, aux = state_of(name, method, cells)
        with on_threads(data.draw(st.sampled_from([3, 2, 1]))):
            whole, number = advanced(sweeps_of(name), method, q, aux, is_split=is_split)
        # A part from one end to the other, or a small one.
        long = data.draw(st.sampled_from(range(len(cells))))
        starts = [(a != long) * data.draw(st.integers(0, n - 1)) for a, n in enumerate(cells)]
        stops = [n if a == long else min(starts[a] + 9, n) for a, n in enumerate(cells)]
        box = [slice(start, stop + 2 * ghost) for start, stop in zip(starts, stops, strict=True)]
        own = [in_fortran_order(array[(slice(None), *box)]) for array in (q, aux)]
        with on_threads(1):
            part, own_number = advanced(sweeps_of(name), method, *own, is_split=is_split)
        expected = whole[(slice(None), *map(slice, starts, stops))]
        if is_split and len(cells) == 3:  # As in Clawpack, the outer ghosts miss the early sweeps.
            part, expected = part[:, :, 1:-1, 1:-1], expected[:, :, 1:-1, 1:-1]
        assert torch.equal(part, expected) and own_number <= number


@pytest.mark.parametrize(("name", "method", "is_split"), COMPILED, ids=str)
def test_tiles_and_slabs_equal_plain_torch(name, method, is_split, monkeypatch):
    monkeypatch.setattr(fused, "_CELLS_IN_A_SLAB", 1)
    cells = {1: (5_000,), 2: (4_200, 27), 3: (20, 30, 27)}[int(name[-2])]
    q, aux = state_of(name, method, cells)
    with on_threads(1):
        found = advanced(sweeps_of(name), method, q, aux, is_split=is_split)
        with forced("torch"):
            expected = advanced(sweeps_of(name), method, q, aux, is_split=is_split)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_step_leaves_its_ghosts_and_its_courant_number_passes_over_nan(backend):
    name, method, _ = COMPILED[2]
    q, aux = state_of(name, method)
    q[0, 5, 5], q[1, 15, 9] = -1.0, 40.0
    before = q.clone()
    with forced(backend):
        number = sweeps_of(name).step(method, q, aux, DT, DELTA[:2], DATA)
    assert 0.5 < number < math.inf and q.isnan().any()
    before[:, 2:-2, 2:-2] = q[:, 2:-2, 2:-2]
    torch.testing.assert_close(q, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("method", "change", "words"),
    [
        (Classic(limiters=(7,)), None, r"limiters must be among \(0, 1, 2, 3, 4, 5\), not \(7,\)"),
        (Classic(limiters=(1, 1)), None, r"3 waves, but the limiters are \(1, 1\)"),
        (Classic(order=3), None, "order must be 1 or 2, not 3"),
        (Classic(transverse_waves=22), None, "transverse_waves must be among .*, not 22"),
        (Classic(num_ghost=1), None, "needs 2 ghost cells, not 1"),
        (Classic(index_capa=1), None, "index_capa is 1, but aux has 1 fields"),
        (SharpClaw(lim_type=1), None, "lim_type must be among .*, not 1"),
        (SharpClaw(num_ghost=2), None, "needs 3 ghost cells, not 2"),
        (Classic(num_ghost=8), None, r"8 ghost cells at each end .* \(3, 23, 15\)"),
        (Classic(), torch.Tensor.float, "aux must be float64 .* it is torch.float32"),
        (Classic(), torch.Tensor.contiguous, "aux must be float64 in Fortran order"),
        (Classic(), lambda aux: aux[..., 1:], r"on \(23, 15\) cells .* shape \(1, 23, 14\)"),
    ],
)
def test_what_no_kernel_can_take_is_named(method, change, words):
    q, aux = state_of(SHALLOW, Classic())
    with pytest.raises(ValueError, match=words):
        advanced(sweeps_of(SHALLOW), method, q, change(aux) if change else aux)

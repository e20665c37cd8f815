"""What the classic and the SharpClaw solvers both need in parallel: boundaries and gauges."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from clawpack.pyclaw.solver import BC

from petsctorch.claw import check, fit, ghosts, kernel_choice
from petsctorch.claw.division import Division
from petsctorch.claw.finite import require_capacity, require_finite
from petsctorch.claw.gauges import record_gauges
from petsctorch.claw.geometry import require_parallel
from petsctorch.claw.implicit_source import ImplicitSource
from petsctorch.claw.solution import adopt_parts
from petsctorch.claw.state import State
from petsctorch.claw.switching import Switching
from petsctorch.memory import ledger
from petsctorch.runtime import solo

if TYPE_CHECKING:
    from torch import Tensor

    from petsctorch.claw.torch_kernels import TorchKernels

# How much shorter a step is taken again if a speed in it was infinite, and how often.
_SHORTENING, _MOST_OVERFLOWS = 1e3, 5


class Solver(Switching):
    """The first base of every parallel solver. PyClaw's own class for it comes second."""

    qbc: np.ndarray
    auxbc: np.ndarray
    implicit_source: ImplicitSource | None = None
    check_finite = True
    _dt_is_chosen = False
    _overflows = 0
    # Whether q has been found finite: at the end of the last call, and on this rank by a kernel.
    _ended_finite = _stepped_finite = False
    # Whether none of the script's code can run before the next step.
    _is_undisturbed = False
    # Among whom the kernels are shared, if the arrays are whole.
    _division: Division | None = None
    # Rank 0's peak on whole arrays, in units of q.
    _copies_of_q = 4

    def __init__(self, riemann_solver: Any = None, claw_package: str | None = None) -> None:
        # Left to itself, PyClaw guesses the package from the name of the class's module.
        # A serial script's subclass has to name PyClaw's, whose CFL would not reduce.
        is_foreign = claw_package and not claw_package.startswith("clawpack")
        super().__init__(riemann_solver, claw_package if is_foreign else __package__)
        fit.expect(self.num_eqn, self._copies_of_q)

    def setup(self, solution: Any) -> None:
        """Prepare for a solution as PyClaw does. Collective."""
        adopt_parts(solution)
        super().setup(solution)

    def evolve_to_time(self, solution: Any, tend: float | None = None) -> Any:
        """Advance as PyClaw does, but return no state that is not finite. Collective."""
        adopt_parts(solution)
        if not self._is_set_up:
            self.setup(solution)
        # With callbacks, each step looks for itself. On a device, nothing can have changed.
        is_undisturbed = self._torch_kernels(solution.state) and not self._needs_numpy()
        if is_undisturbed and self._residence is None:
            self._look_again(solution.state)
        with self._on_device(solution.state):
            self._is_undisturbed = bool(is_undisturbed)
            try:
                status = super().evolve_to_time(solution, tend)
            finally:
                self._is_undisturbed = False
            if check.current is not None:
                check.current.look(self, solution.state, before_step=False)
            if self.check_finite:
                require_finite(solution.state, is_known=self._stepped_finite)
        self._ended_finite, self._stepped_finite = self.check_finite, False
        return status

    def step(self, solution: Any, take_one_step: bool, tstart: float, tend: float | None) -> Any:
        """Take one step, between the two halves of `implicit_source` if there is one."""
        adopt_parts(solution)
        source, state, time = self.implicit_source, solution.state, solution.t
        if check.current is not None:
            check.current.look(self, state, before_step=True)
        # Not after the step, which may yet be rejected.
        if self.check_finite and not self._ended_finite:
            require_finite(state, is_known=self._stepped_finite)
        self._ended_finite = self._stepped_finite = False
        if not self._is_undisturbed:
            self._look_again(state)
        if source is None:
            result = super().step(solution, take_one_step, tstart, tend)
            self._mention_wild_trial(state)
            return result
        if "LMM" in getattr(self, "time_integrator", ""):
            raise ValueError(f"a split source needs a one-step method, not {self.time_integrator}")
        self.get_dt(time, tstart, tend, take_one_step)
        source._before_step(self, state, time)
        # SharpClaw must take its first slope again, now that q has changed, and with this dt.
        self.accept_step, self.dt_old, self._dt_is_chosen = True, self.dt, True
        try:
            result = super().step(solution, take_one_step, tstart, tend)
        finally:
            self._dt_is_chosen = False
        self._mention_wild_trial(state)
        if self.accept_reject_step(state):
            source._after_step(self, state, time)
        return result

    def _look_again(self, state: State) -> None:
        """Take in what the script's code may have changed for the torch kernels. Collective."""
        if self._torch is not None:
            self._torch.refresh()
            require_capacity(state)

    def _mention_wild_trial(self, state: State) -> None:
        """A NaN resets the Fortran's running maximum, which no parallel one can follow."""
        if self._torch is None or not self._torch.is_twin or self.accept_reject_step(state):
            return
        with np.errstate(all="ignore"):
            total = state.patch.partition.comm.allreduce(float(state.q.sum()))
        if not math.isfinite(total):
            kernel_choice.say_once(
                state,
                "a step was so long that it gave NaN, and is taken again; the steps that follow "
                "may have other lengths than on the Fortran, unless solver.dt_initial is shorter",
            )

    def get_dt(self, *arguments: Any) -> None:
        if self._dt_is_chosen:
            return
        if self._torch is not None:
            self._survive_overflow(time=arguments[0])
        super().get_dt(*arguments)

    def _survive_overflow(self, time: float) -> None:
        """After an infinite Courant number PyClaw would stand still, and return as if done."""
        self._overflows = self._overflows + 1 if self.cfl.get_cached_max() == math.inf else 0
        if self._overflows:
            self.cfl.set_global_max(_SHORTENING * self.cfl_desired)
        if self._overflows > _MOST_OVERFLOWS:
            raise FloatingPointError(
                f"a wave's speed is infinite at t = {time:g}, however short the step; a depth, a "
                "density or a ghost cell's capacity may be 0"
            )

    def _allocate_bc_arrays(self, state: State) -> None:
        require_parallel("solver", state, State)
        partition = state.patch.partition
        partition._field_halo(self.num_ghost)  # Refuses parts that are narrower than their ghosts.
        self.cfl._comm = partition.comm
        if solo.current is not None:
            self._division = Division(solo.current, state.grid.num_cells, self.num_ghost)
        self._ended_finite = False
        super()._allocate_bc_arrays(state)
        ledger.register(self, "fields", _ghosted_bytes, allocator="numpy", label="PyClaw solver")

    def _apply_bcs(self, state: State) -> None:
        """Fill `qbc` and `auxbc`, in serial PyClaw's order, which decides corners. Collective."""
        partition = state.patch.partition
        if max(partition.proc_sizes) > 1:
            self.cfl._compare_next(state, self.dt)
        self.qbc = state.get_qbc_from_q(self.num_ghost, self.qbc)
        lower = [("q", self.qbc, self.bc_lower, self.user_bc_lower)]
        upper = [("q", self.qbc, self.bc_upper, self.user_bc_upper)]
        if state.num_aux:
            self.auxbc = state.get_auxbc_from_aux(self.num_ghost, self.auxbc)
            lower.insert(0, ("aux", self.auxbc, self.aux_bc_lower, self.user_aux_bc_lower))
            upper.insert(0, ("aux", self.auxbc, self.aux_bc_upper, self.user_aux_bc_upper))

        for axis, dim in enumerate(state.grid.dimensions):
            for is_lower, conditions in ((True, lower), (False, upper)):
                for name, array, kinds, custom in conditions:
                    if kinds[axis] == BC.periodic and partition.proc_sizes[axis] > 1:
                        ghosts.wrap(partition, array, self.num_ghost, axis, lower=is_lower)
                    elif not (dim.on_lower_boundary if is_lower else dim.on_upper_boundary):
                        continue
                    elif kinds[axis] == BC.custom:
                        arrays = (array,) if self._use_old_bc_sig else (self.qbc, self.auxbc)
                        custom(state, dim, state.t, *arrays, self.num_ghost)
                    elif kinds[axis] in (BC.extrap, BC.wall) and self._residence is not None:
                        is_wall = kinds[axis] == BC.wall
                        turned = self.reflect_index[axis] if is_wall and name == "q" else None
                        ghosts.fill_end(array, self.num_ghost, axis, is_lower, is_wall, turned)
                    else:
                        standard = self._bc_lower if is_lower else self._bc_upper
                        axis_first = array.swapaxes(1, axis + 1)
                        standard(kinds[axis], state, dim, state.t, axis_first, axis, name)

        # A custom condition may set only what borders on its rank's own cells, or reach into them.
        if any(BC.custom in kinds for _, _, kinds, _ in (*lower, *upper)):
            for _, array, _, _ in lower:
                ghosts.exchange(partition, array, self.num_ghost)

    def _workers(self) -> Division | None:
        """Return the ranks that take part in the next kernel on whole arrays, if there are any."""
        return self._division if self._division and self._division.admits(self) else None

    def _torch_kernels(self, state: State) -> "TorchKernels | None":
        if self._is_undisturbed:
            return self._torch
        kernels = super()._torch_kernels(state)
        if kernels is not None and self._division is not None:
            self._division.lend_cores(self, is_on_gpu=kernels.is_elsewhere)
        return kernels

    def _conclude(self, courant_number: "Tensor", q: Any) -> None:
        """Take in the torch kernels' Courant number, and check q in the same wait. Collective."""
        from petsctorch.claw.torch_kernels import read_together

        is_last = self._is_undisturbed and self.implicit_source is None and self.check_finite
        (number,), self._stepped_finite = read_together([courant_number], q if is_last else None)
        self.cfl.update_global_max(number)

    def write_gauge_values(self, solution: Any) -> None:
        """Record the gauges at the solution's time. Collective."""
        if solution.state.grid.gauges:
            record_gauges(solution.state, self.compute_gauge_values)


def _ghosted_bytes(solver: Solver) -> int:
    return solver.qbc.nbytes + solver.auxbc.nbytes

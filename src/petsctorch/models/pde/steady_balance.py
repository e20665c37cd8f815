"""The equations of a steady state, and the sizes that make their residual free of all units."""

import math
from functools import cached_property

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.kernels.norms import column_norms
from petsctorch.models.pde.equations import Equations
from petsctorch.models.stepping.system import by_cell
from petsctorch.models.stepping.tolerances import extremes

# A species that has fallen below this share of its largest value is on its way to 0.
_VANISHING = 1e-6
# A step that is smaller than this share of the state leaves its sizes as they are.
_SLIGHT = 1e-2
# A sweep that multiplies a size by more than this has taken it from another species.
_DRIVEN = 16
# Within this factor, one species alone is as good in its present unit as in any other.
_FAR = 2.0**30


class Balance:
    """0 = `shift` `mass` (v - `last`) - rates, with v = u / units. All is collective.

    A row's size is what its terms would come to if none cancelled and each species had its largest
    value. The residual over that size is about 1 for a poor guess, and 1e-16 at best.

    Attributes:
        shift: 1 / Δt in a pseudo-time step, and otherwise 0.
        sizes: Each species' largest v, as of the last `measure`.
        row_sizes, residual: Vecs, as of then.
    """

    def __init__(
        self, equations: Equations, state: torch.Tensor, time: float, matrix: PETSc.Mat
    ) -> None:
        assert equations.jacobian is not None
        self._jacobian = equations.jacobian
        self.equations, self.matrix, self._time = equations, matrix, time
        self._comm, self.shift = matrix.comm.tompi4py(), 0.0
        self._vecs: list[PETSc.Vec] = []
        self.v, self.row_sizes, self.residual = (self.new_vec() for _ in range(3))
        self.sizes = np.ones(state.shape[1])
        self._is_filled, self._has_idle_rows, self._sign = False, False, 0.0
        # The states of the Vecs when the Jacobian and the residual were written, with no shift.
        self._jacobian_at: int | None = None
        self._residual_at: tuple[int, int] | None = None
        self._peaks = abs(extremes(self._comm, state)).max(axis=0)
        self._units = np.where(self._peaks > 0, _power_of_2(self._peaks), 1.0)
        equations.units = self._tensor(self._units)
        equations.weights = torch.ones_like(equations.units)
        torch.div(state, equations.units, out=by_cell(self.v, "w"))

    def new_vec(self) -> PETSc.Vec:
        """Return one that `destroy` frees. New memory is slow, so each waits until it is needed."""
        self._vecs.append(self.equations.new_vec())
        return self._vecs[-1]

    last = cached_property(lambda self: self.new_vec())
    work = cached_property(lambda self: self.new_vec())
    _step_rows = cached_property(lambda self: self.new_vec())

    def destroy(self) -> None:
        for vec in self._vecs:
            vec.destroy()

    def state(self) -> torch.Tensor:
        return by_cell(self.v, "r") * self.equations.units

    def write_residual(self, v: PETSc.Vec, out: PETSc.Vec) -> None:
        is_own = v == self.v and out == self.residual and not self.shift
        if is_own and self._residual_at == (v.stateGet(), out.stateGet()):
            return
        self.equations.balance(self._time, v, out)
        out.scale(-1.0)
        self._residual_at = (v.stateGet(), out.stateGet()) if is_own else None
        if self.shift:
            change = by_cell(v, "r") - by_cell(self.last, "r")
            by_cell(out, "rw").addcmul_(change, self._mass, value=self.shift)

    def write_jacobian(self, v: PETSc.Vec) -> None:
        at = v.stateGet() if v == self.v and not self.shift else None
        if self._is_filled and at is not None and at == self._jacobian_at:
            return
        self._jacobian_at = at
        self.equations.fill_jacobian(self._time, v, self.shift)
        if self.shift and self._sign:
            self.matrix.shift(self.shift * self._sign)
        self._is_filled = not self.shift

    def complete_jacobian(self) -> None:
        if not self._is_filled:
            self.write_jacobian(self.v)

    def spare_idle_rows(self, residual: PETSc.Vec, update: PETSc.Vec) -> bool:
        """Zero a linear solve's `update` where the rate is always 0; say whether it is anywhere."""
        if self._has_idle_rows:
            self.equations.spare_idle_rows(residual, update)
        return self._has_idle_rows

    def has_vanished(self) -> bool:
        """Say whether a species is so far below its largest value that it was taken for 0."""
        largest = self._largest(self.v) * self._units
        return bool(((largest > 0) & (largest < _VANISHING * self._peaks)).any())

    def scaled_norm(self, residual: PETSc.Vec, kind: int = PETSc.NormType.INFINITY) -> float:
        rows = by_cell(self._step_rows if self.shift else self.row_sizes, "r")
        lowest, highest, squares = column_norms(by_cell(residual, "r"), rows)
        if kind == PETSc.NormType.NORM_2:
            return math.sqrt(self._comm.allreduce(squares.sum()))
        largest = math.inf if np.isnan(squares).any() else max(-lowest.min(), highest.max())
        return float(self._comm.allreduce(largest, MPI.MAX))

    def norms(self) -> np.ndarray:
        """Return each species' 2-norm in `v`."""
        return np.sqrt(self._comm.allreduce(column_norms(by_cell(self.v, "r"))[2]))

    def relative_size(self, change: PETSc.Vec, v: PETSc.Vec | None = None) -> float:
        """Return the largest entry, beside its species' size, which may have grown in `v`."""
        sizes = self.sizes if v is None else np.maximum(self.sizes, self._largest(v))
        return float((self._largest(change) / sizes).max())

    def follow(self, update: PETSc.Vec) -> float:
        """Let the sizes follow `v`, which has just taken an update; return its relative size."""
        change = self._largest(update)
        if not np.isfinite(change).all():
            return math.inf
        if (change > _SLIGHT * self.sizes).any():
            self.sizes = np.maximum(self._largest(self.v), np.maximum(change, _SLIGHT * self.sizes))
        return float((change / self.sizes).max())

    def measure(self, *, keep_jacobian: bool = False) -> float:
        """Find the sizes at `v`, and return its scaled residual, or NaN. The shift becomes 0."""
        self.shift = 0.0
        self.write_residual(self.v, self.residual)
        if self._has_idle_rows or not (keep_jacobian and self._is_filled):
            self._jacobian.hold(None)
            self._is_filled &= not self._has_idle_rows
            self.write_jacobian(self.v)
        largest = self._largest(self.v)
        self._peaks = np.maximum(self._peaks, largest * self._units)
        self.sizes = np.maximum(largest, _VANISHING * self._peaks / self._units)
        self._estimate_missing_sizes()
        self._sum_rows()
        smallest_rows, self._largest_rows = extremes(self._comm, by_cell(self.row_sizes, "r"))
        if not np.isfinite(self._largest_rows).all():
            return math.nan
        self._has_idle_rows = not smallest_rows.all()
        if self._has_idle_rows:  # Such a cell stays as it is, as under a mask.
            rows = by_cell(self.row_sizes, "rw")
            self._jacobian.hold(idle := rows == 0)
            rows += idle * self._tensor(self._largest_rows + (self._largest_rows == 0))
            self._is_filled = False
        return self.scaled_norm(self.residual)

    def allow_for(self, update: PETSc.Vec) -> None:
        """Raise the sizes to those of an update."""
        self.sizes = np.fmax(self.sizes, self._largest(update))
        self.write_residual(self.v, self.residual)
        self._sum_rows()

    def rescale(self) -> None:
        """Give PETSc species and rows of size 1, so that it overlooks none. `measure` first."""
        factors = _power_of_2(self.sizes)
        rows = np.where(self._largest_rows > 0, _power_of_2(self._largest_rows), factors)
        if len(rows) == 1 and all(1 / _FAR < each < _FAR for each in (*factors, *rows)):
            return
        by_cell(self.v, "rw").div_(self._tensor(factors))
        by_cell(self.row_sizes, "rw").div_(self._tensor(rows))
        self._units, self.sizes = self._units * factors, self.sizes / factors
        self._largest_rows = self._largest_rows / rows
        self.equations.units = self._tensor(self._units)
        self.equations.weights = self.equations.weights * self._tensor(factors / rows)
        self._is_filled, self._residual_at = False, None

    def prepare_steps(self) -> np.ndarray:
        """Return the fastest rate, 1 / time, of each species that has one. Call `measure` first."""
        inertia, weights = self.equations.inertia, self.equations.weights
        self._mass = weights if inertia is None else weights * inertia
        has_mass = extremes(self._comm, self._mass.view(-1, len(self.sizes)))[1] > 0
        if not has_mass.any():  # Equations that are all algebraic relax, whichever their sign.
            self.matrix.getDiagonal(self.work)
            self._sign = math.copysign(1.0, self.work.sum())
            self._mass, weights = torch.full_like(weights, self._sign), torch.ones_like(weights)
        rates = self._largest_rows / self.sizes / weights.cpu().numpy()
        return rates[(rates > 0) & (has_mass | bool(self._sign))]

    def begin_step(self, length: float) -> None:
        self.v.copy(self.last)
        self.shift, rows = 1 / length, by_cell(self.row_sizes, "r")
        terms = self._mass.abs() * self._tensor(self.sizes)
        torch.add(rows, terms, alpha=self.shift, out=by_cell(self._step_rows, "w"))

    def _estimate_missing_sizes(self) -> None:
        """A species that is 0 so far gets the size that a Jacobi sweep could give it."""
        is_estimate = self.sizes == 0
        while (missing := self.sizes == 0).any():
            found = self._swept_sizes() * missing
            self.sizes = self.sizes + (found if found.any() else missing)
        for _ in range(is_estimate.sum() - 1):  # One may be driven mostly by another such.
            found = self._swept_sizes()
            if not (is_driven := is_estimate & (found > _DRIVEN * self.sizes)).any():
                break
            self.sizes = np.where(is_driven, found, self.sizes)

    def _swept_sizes(self) -> np.ndarray:
        self._sum_rows(over_diagonal=True)
        return self._largest(self.row_sizes)

    def _sum_rows(self, *, over_diagonal: bool = False) -> None:
        vectors = by_cell(self.residual, "r"), by_cell(self.row_sizes, "w")
        sizes = self._tensor(self.sizes)
        self._jacobian.write_row_sizes(sizes, *vectors, over_diagonal=over_diagonal)

    def _largest(self, vec: PETSc.Vec) -> np.ndarray:
        return abs(extremes(self._comm, by_cell(vec, "r"))).max(axis=0)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.equations.device)


def _power_of_2(sizes: np.ndarray) -> np.ndarray:
    """Scaling by it rounds nothing."""
    return np.ldexp(1.0, np.frexp(sizes)[1])

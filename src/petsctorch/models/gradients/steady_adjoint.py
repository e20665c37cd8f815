"""The backward pass of a steady state: one solve with the transposed Jacobian.

If the Jacobian is singular, the steady states form a family, in which the guess's conserved totals
pick one. The adjoint of a few long steps in pseudo-time then keeps those totals, as the solver did.
"""

import contextlib
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.streams import one_stream
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.models.gradients.by_inputs import ByInputs
from petsctorch.models.gradients.problem import Problem, name_of
from petsctorch.models.pde.steady import linear_solvers
from petsctorch.models.stepping.system import by_cell
from petsctorch.models.stepping.tolerances import extremes
from petsctorch.runtime.together import failing_together, require_same
from petsctorch.solvers import true_residual
from petsctorch.solvers.database import needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.pc.base import breakdowns_kept
from petsctorch.solvers.refusals import abandoned_on_error
from petsctorch.solvers.stencil_system import NotConvergedError, transposable

# The shifts of the steps in pseudo-time, beside the slowest species' fastest rate.
_SHIFTS = (1e-2, 1e-4, 1e-6, *[1e-8] * 6)
# They end once the gradient by the guess changes by so little. A total is conserved to the second.
_SETTLED, _CONSERVED = 1e-7, 1e-5


@dataclass
class Rest:
    """The `node.Record` of a steady state. The `guess` is (cells, species)."""

    problem: Problem
    guess: Tensor
    rtol: float

    def gradients(self, by_result: Tensor) -> list[Tensor]:
        problem, model = self.problem, self.problem.model
        require_same(problem.comm, "backward", time=model.time, rtol=self.rtol)
        with contextlib.ExitStack() as stack:
            stack.callback(free_dropped_objects, problem.comm)
            stack.enter_context(one_stream(model._device))
            stack.enter_context(with_defaults(model._prefix, model._options))
            stack.enter_context(transposable(problem.comm, model._prefix))
            stack.enter_context(breakdowns_kept())  # A singular matrix is no failure here.
            return _Adjoint(self, stack).gradients(by_result.to(model._device).flatten(0, -2))


class _Adjoint:
    """Solves in units in which each species, and its largest row, has size 1. All is collective."""

    def __init__(self, rest: Rest, stack: contextlib.ExitStack) -> None:
        self._rest, self._problem, self._stack = rest, rest.problem, stack
        self._comm, self._time, state = (
            rest.problem.comm,
            rest.problem.model.time,
            rest.problem.last,
        )
        self._equations = equations = self._own(rest.problem.equations())
        self._v, self._b, self._x, self._rows, self._columns = (
            self._own(equations.new_vec()) for _ in range(5)
        )
        both = rest.problem.discretised + rest.problem.reaction
        self._products = ByInputs(equations, both, among=both)
        self._by_inputs = self._own(self._products.new_vec(self._v))
        equations.units = _powers_of_2(self._largest(state))
        torch.div(state, equations.units, out=by_cell(self._v, "w"))
        self._is_assembled: bool | None = None
        self._idle, self._failure = torch.zeros_like(state, dtype=torch.bool), ""
        self._fill(0.0, assembled=False)
        rows = self._sums(0, torch.ones_like(state))
        self._rates, self._idle = self._largest(rows), rows == 0
        equations.weights = 1 / _powers_of_2(self._rates)

    def gradients(self, by_state: Tensor) -> list[Tensor]:
        equations = self._equations
        with failing_together(self._comm):
            if not by_state.isfinite().all():
                raise FloatingPointError("the gradient by the steady state is not finite")
        wanted = by_state * equations.units
        if (solution := self._solved(wanted, 0.0)) is not None:
            kept = totals = solution * self._idle
            w = solution * ~self._idle * equations.weights
        else:
            w, kept, totals = self._in_pseudo_time(wanted)
        if self._largest(kept).max() > 10 * _SETTLED * self._largest(wanted).max():
            self._require_conserved(totals)
        found = self._products.gradients(self._applied(w, self._v))
        return self._problem.gradients(kept / equations.units, found)

    def _in_pseudo_time(self, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights of the rates, the gradient by the guess, and its conserved total."""
        equations, failure, inertia = self._equations, self._failure, self._equations.inertia
        has_mass = self._rates > 0 if inertia is None else self._largest(inertia) * self._rates > 0
        rate = float(self._rates[has_mass].min()) if has_mass.any() else 1.0
        mass, sign = equations.weights * (1 if inertia is None else inertia), 0.0
        if inertia is not None and not self._largest(inertia).any():  # As the solver has it.
            self._fill(0.0, assembled=False).getDiagonal(self._x)
            mass = torch.full_like(mass, sign := math.copysign(1.0, self._x.sum()))
        w, size, kept = torch.zeros_like(wanted), self._largest(wanted).max(), wanted
        for share in _SHIFTS:
            shift, before = share * rate, kept
            if (solution := self._solved(before, shift, sign)) is None:
                break
            w, kept = w + solution * equations.weights, shift * mass * solution
            if share == _SHIFTS[-1] and self._largest(kept - before).max() <= _SETTLED * size:
                return w, kept, shift * solution * equations.weights
        with failing_together(self._comm):
            raise NotConvergedError(
                f"there is no gradient: the transposed solve ended with {failure}, and steps in "
                "pseudo-time did not settle. The steady state may lie at a fold, or be unique only "
                "up to a constant that the loss depends on"
            )

    def _require_conserved(self, total: Tensor) -> None:
        """Raise unless Σ `total` v keeps its value in another state too, whatever the inputs."""
        equations, generator = self._equations, torch.Generator().manual_seed(self._comm.rank)
        noise = torch.rand((2, *total.shape), generator=generator, dtype=total.dtype, device="cpu")
        nearby, scrambling = noise.to(total.device)
        middle = (self._rest.guess.to(total.device) / equations.units + by_cell(self._v, "r")) / 2
        by_cell(self._b, "w").copy_(middle * (1 - 0.1 * nearby) + 0.01 * nearby)
        equations.balance(self._time, self._b, self._x)
        terms = total * by_cell(self._x, "r") / equations.weights
        sums = defaultdict[tuple[str, int], float](float)
        sums["the guess", 0], sums["the guess", 1] = float(terms.sum()), float(terms.abs().sum())
        for at, w in enumerate((total, total * scrambling)):
            for source, gradient in self._products.gradients(self._applied(w, self._b)):
                ramp = torch.arange(1.0, gradient.numel() + 1, device=gradient.device).cos()
                terms = gradient.flatten() * ramp
                sums[name_of(source), at] += float((terms.abs() if at else terms).sum())
        sums = self._comm.allreduce(sums, op=_added)
        changing = [
            n for (n, at), x in sums.items() if not (at or abs(x) <= _CONSERVED * sums[n, 1])
        ]
        with failing_together(self._comm):
            if changing:
                raise FloatingPointError(
                    f"steady_state has no gradient by {', '.join(changing)}: the Jacobian is "
                    "singular, and the steady state is not the one that shares a fixed total with "
                    "the guess. Use trajectory, up to a time at which the state is at rest"
                )

    def _applied(self, w: Tensor, v: PETSc.Vec) -> PETSc.Vec:
        self._products.move_to(self._time, v)
        self._products.write(w.contiguous(), 1.0, self._by_inputs)
        self._raise_fault()
        return self._by_inputs

    def _solved(self, rhs: Tensor, shift: float, sign: float = 0.0) -> Tensor | None:
        grid, prefix = self._problem.grid, self._problem.model._prefix
        by_cell(self._b, "w").copy_(rhs)
        for options in linear_solvers(prefix, grid, rhs):
            with contextlib.ExitStack() as stack:
                stack.enter_context(with_defaults(prefix, options))
                dmda = stack.enter_context(dm_if_needed(grid, rhs.shape[1], prefix, rhs.device))
                matrix = self._fill(shift, assembled=needs_entries(prefix))
                rows = _inverses(self._sums(0, torch.ones_like(rhs)))
                by_cell(self._rows, "w").copy_(rows)
                by_cell(self._columns, "w").copy_(_inverses(self._sums(1, rows)))
                if sign:
                    matrix.shift(shift * sign)
                ksp = PETSc.KSP().create(self._comm)
                stack.callback(ksp.destroy)
                ksp.setOptionsPrefix(f"{prefix}adjoint_")
                ksp.getPC().setOptionsPrefix(prefix or None)
                ksp.setOperators(matrix)
                if dmda is not None:
                    ksp.getPC().setDM(dmda)
                ksp.setType("gmres")
                ksp.setGMRESRestart(100)
                ksp.setTolerances(self._rest.rtol, max_it=3 * options.get("ksp_max_it", 1000))
                ksp.setFromOptions()
                system = true_residual.Equations(matrix, self._rows, False, self._columns)
                with abandoned_on_error(ksp):
                    verdict = true_residual.checked_solve(ksp, system, self._b, self._x)
                if verdict.converged:
                    return by_cell(self._x, "r").clone()
                self._failure = f"{verdict.reason}, at a relative residual of {verdict.scaled:.3g}"
        return None

    def _fill(self, shift: float, *, assembled: bool) -> PETSc.Mat:
        equations = self._equations
        if assembled != self._is_assembled:
            equations.new_jacobian(assembled=assembled)
        assert equations.jacobian is not None
        self._is_assembled = assembled
        equations.jacobian.hold(self._idle)
        equations.fill_jacobian(self._time, self._v, shift)
        self._raise_fault()
        return equations.jacobian.matrix

    def _sums(self, side: int, row_factors: Tensor) -> Tensor:
        """Return the magnitudes in each row, or roughly those in each column."""
        assert self._equations.jacobian is not None
        factors = row_factors.view(*self._problem.grid.shape, -1)
        sums = torch.zeros_like(factors)
        for (_, *species), entry in self._equations.jacobian.entries.items():
            sums[..., species[side]].addcmul_(
                entry.abs().nan_to_num(0, 0), factors[..., species[0]]
            )
        return sums.view(row_factors.shape)

    def _raise_fault(self) -> None:
        fault, self._equations.fault = self._equations.fault, None
        with failing_together(self._comm):
            if fault is not None:
                raise fault

    def _largest(self, values: Tensor) -> Tensor:
        return torch.from_numpy(abs(extremes(self._comm, values)).max(axis=0)).to(values.device)

    def _own(self, thing: Any) -> Any:
        self._stack.callback(thing.destroy)
        return thing


def _powers_of_2(sizes: Tensor) -> Tensor:
    return sizes.where(sizes > 0, 1.0).log2().round().exp2()


def _inverses(sizes: Tensor) -> Tensor:
    return 1 / sizes.where(sizes > 0, 1.0)


def _added(first: dict[Any, float], second: dict[Any, float]) -> dict[Any, float]:
    return {key: first.get(key, 0) + second.get(key, 0) for key in {**first, **second}}

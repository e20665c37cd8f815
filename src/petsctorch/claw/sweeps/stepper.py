"""The door: steps on PyClaw's ghosted arrays, for one Riemann solver."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from petsctorch.claw.riemann.calling import Data, as_reals
from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.riemann.tracing import TracedSolver
from petsctorch.claw.sweeps import classic, sharpclaw
from petsctorch.claw.sweeps.methods import Classic, SharpClaw
from petsctorch.claw.sweeps.problem import Problem
from petsctorch.claw.sweeps.reuse import with_reuse
from petsctorch.claw.sweeps.slabs import Array, Runner, new_like, run_on_box
from petsctorch.claw.sweeps.staged import Staged
from petsctorch.claw.sweeps.stages import scheduled
from petsctorch.claw.sweeps.stencil import AUX, HERE, RESULT, Q
from petsctorch.codegen.backends import backend_for

Tensor = torch.Tensor


class _Compiled(NamedTuple):
    runner: Runner
    # The keys of `problem_data` whose values it takes.
    variables: list[str]


class Sweeps:
    """Holds a solver's traces and kernels, and no array. No call is collective.

    q and aux are float64 tensors on any one device, of shape (entries, nx + 2 g, ny + 2 g, ...) for
    g ghost cells, in Fortran order. aux may be None. `delta` is the cells' widths.

    The Courant number is a 0-d tensor on that device, for which the host has not waited. It is
    taken over the same interfaces as Clawpack's, and passes over speeds that are NaN.
    """

    def __init__(self, solver: RiemannSolver) -> None:
        self._solver, self._has_warned = solver, False
        self._traced: TracedSolver | None = None
        self._compiled: dict[object, _Compiled] = {}

    def count_waves(self, q: Tensor, aux: Tensor | None, problem_data: Data) -> int:
        """Here q and aux may have any ghosts and order, as only their middle cell is read."""
        traced = self._traces(q, q[:0] if aux is None else aux, problem_data)
        return traced.traced("normal", {"axis": 0}, problem_data).shapes[0][0]

    def refresh(self) -> None:
        """Notice changes in what the solver's functions close over. This calls each of them."""
        if self._traced and any(call.has_changed() for call in self._traced.calls.values()):
            self._traced = None

    def sweep(
        self,
        method: Classic,
        axis: int,
        q: Tensor,
        aux: Tensor | None,
        dt: float,
        delta: Sequence[float],
        problem_data: Data,
    ) -> Tensor:
        """Advance q along one axis, in place, and return the Courant number.

        For the next sweep's sake lines of ghosts advance too: all in 2D, and one layer in 3D.
        """
        if not 0 <= axis < q.ndim - 1:
            raise ValueError(f"q of shape {tuple(q.shape)} has no axis {axis}")
        method = method._replace(transverse_waves=0)
        return self._run(method, axis, q, aux, q, [dt, *delta], problem_data)

    def step(
        self,
        method: Classic,
        q: Tensor,
        aux: Tensor | None,
        dt: float,
        delta: Sequence[float],
        problem_data: Data,
    ) -> Tensor:
        """Advance q along all axes at once, in place but for ghosts. Return the Courant number."""
        return self._run(method, 0 if q.ndim == 2 else None, q, aux, q, [dt, *delta], problem_data)

    def change(
        self,
        method: SharpClaw,
        q: Tensor,
        aux: Tensor | None,
        dt: float,
        delta: Sequence[float],
        problem_data: Data,
    ) -> tuple[Tensor, Tensor]:
        """Return dt times q's rate of change, new and without ghosts, and the Courant number."""
        cells = [max(size - 2 * method.num_ghost, 0) for size in q.shape[1:]]
        change = new_like(q, (*cells[::-1], len(q))).permute(*reversed(range(q.ndim)))
        return change, self._run(method, None, q, aux, change, [dt, *delta], problem_data)

    def _run(
        self,
        method: Classic | SharpClaw,
        axis: int | None,
        q: Tensor,
        aux: Tensor | None,
        result: Tensor,
        numbers: list[float],
        data: Data,
    ) -> Tensor:
        aux = q[:0] if aux is None or not aux.numel() else aux
        num_dim, ghost = q.ndim - 1, method.num_ghost
        _require_arrays(q, aux, ghost, len(numbers) - 1)
        traced = self._traces(q, aux, data)
        key = type(method), method, axis, num_dim, backend_for(q)
        if key not in self._compiled:
            self._compiled[key] = self._compile(traced, method, axis, q, data)
        runner, variables = self._compiled[key]
        for name in variables:
            numbers += as_reals(data[name]).ravel().tolist()  # type: ignore[union-attr]

        lines = 0 if axis is None else 1 if num_dim == 3 else ghost
        corner = [ghost - lines * (each != axis) for each in range(num_dim)]
        extent = [size - 2 * start for size, start in zip(q.shape[1:], corner, strict=True)]
        start = (*corner, 0, 0)[:3]
        arrays = {Q: Array.of(q, start), AUX: Array.of(aux, start)}
        arrays[RESULT] = arrays[Q] if result is q else Array.of(result, HERE)
        return run_on_box(runner, arrays, (*extent, 1, 1)[:3], num_dim - 1, numbers, data)

    def _traces(self, q: Tensor, aux: Tensor, data: Data) -> TracedSolver:
        if not (self._traced and self._traced.holds_for(q, aux, data)):
            self._traced, self._compiled = TracedSolver(self._solver, q, aux), {}
        return self._traced

    def _compile(
        self,
        traced: TracedSolver,
        method: Classic | SharpClaw,
        axis: int | None,
        q: Tensor,
        data: Data,
    ) -> _Compiled:
        num_dim = q.ndim - 1
        if obstacle := method.obstacle(num_dim):
            raise ValueError(obstacle)
        problem = Problem(traced, data, num_dim, fwave=method.fwave, index_capa=method.index_capa)
        stencil = problem.stencil
        if isinstance(method, SharpClaw):
            stencil.finish(sharpclaw.change(problem, method))
        elif axis is None:
            stencil.finish(classic.unsplit_step(problem, method))
        else:
            stencil.finish(classic.split_sweep(problem, method, axis))

        is_eager = any(field.function for field in stencil.fields.values())
        if is_eager and not self._has_warned:
            traced.warn_of_eager_calls()
            self._has_warned = True
        runner: Runner
        in_place = isinstance(method, Classic)
        if backend_for(q) == "cpu" and not is_eager:
            from petsctorch.claw.sweeps.fused import Fused  # A GPU needs no LLVM.

            sizes = {Q: len(q), AUX: traced.num_aux, RESULT: len(q)}
            runner = Fused(
                scheduled(stencil, with_reuse(stencil), in_place=in_place), num_dim, sizes
            )
        else:
            runner = Staged(
                scheduled(stencil, stencil.fields, in_place=in_place), num_dim, q.device
            )
        assert max(*runner.reach.upper, -min(runner.reach.lower)) <= method.num_ghost
        return _Compiled(runner, list(problem.variables))


def _require_arrays(q: Tensor, aux: Tensor, ghost: int, num_dim: int) -> None:
    """The kernels check no bounds."""
    if not 1 <= num_dim == q.ndim - 1 <= 3 or min(q.shape[1:]) <= 2 * ghost:
        raise ValueError(
            f"q must be (num_eqn, *cells) in 1D to 3D, with {ghost} ghost cells at each end and a "
            f"width for each axis; its shape is {tuple(q.shape)}, with {num_dim} widths"
        )
    for name, array in ((Q, q), (AUX, aux)):
        is_ordered = array.permute(*reversed(range(array.ndim))).is_contiguous()
        like_q = array.shape[1:] == q.shape[1:] and array.device == q.device
        if not (is_ordered and like_q and array.dtype == torch.float64):
            raise ValueError(
                f"{name} must be float64 in Fortran order, on {tuple(q.shape[1:])} cells on "
                f"{q.device}; it is {array.dtype}, of shape {tuple(array.shape)} and strides "
                f"{array.stride()}, on {array.device}"
            )

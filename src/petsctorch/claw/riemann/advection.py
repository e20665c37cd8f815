"""q_t + velocity · ∇q = 0, with a constant velocity or one in aux."""

from torch import Tensor

from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.riemann.vectors import Parts, ProblemData, Vector, Waves, scaled, upwinded


def _constant(
    left: Tensor, right: Tensor, problem_data: ProblemData, axis: int
) -> tuple[list[Tensor], Vector]:
    return [right - left], [problem_data["uvw"[axis]]]


def _constant_across(
    left: Tensor, right: Tensor, fluctuation: Tensor, problem_data: ProblemData, axis: int
) -> Parts:
    return upwinded([problem_data["uvw"[axis]]], [list(fluctuation)])


def _on_faces(
    left: Tensor, right: Tensor, aux_right: Tensor, axis: int
) -> tuple[list[Tensor], Vector]:
    return [right - left], [aux_right[axis]]


def _on_faces_across(
    left: Tensor, right: Tensor, fluctuation: Tensor, aux: Tensor, aux_above: Tensor, axis: int
) -> Parts:
    down, up = aux[axis].clamp(max=0), aux_above[axis].clamp(min=0)
    return scaled(down, list(fluctuation)), scaled(up, list(fluctuation))


def _in_cells(left: Tensor, right: Tensor, aux_left: Tensor, aux_right: Tensor) -> Waves:
    jump, back, forth = list(right - left), aux_left[0].clamp(max=0), aux_right[0].clamp(min=0)
    return [jump], [back + forth], scaled(back, jump), scaled(forth, jump)


# The velocity is u, v and w in `problem_data`.
advection = RiemannSolver(_constant, _constant_across, name="advection")
# aux[axis] is the velocity through a cell's lower face.
advection_on_faces = RiemannSolver(_on_faces, _on_faces_across, name="advection_on_faces")
# In 1D, aux[0] is the velocity in a cell.
advection_in_cells = RiemannSolver(_in_cells, name="advection_in_cells")

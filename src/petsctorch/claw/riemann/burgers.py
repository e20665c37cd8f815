"""q_t + Σ (coeff[axis] q² / 2)_axis = 0. The coefficients are 1 unless `problem_data` has them."""

from typing import Any

import torch
from torch import Tensor

from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.riemann.vectors import Parts, ProblemData, Waves, upwinded


def _half_coefficient(problem_data: ProblemData, axis: int) -> Any:
    return 0.5 * problem_data["coeff"][axis] if "coeff" in problem_data else 0.5


def _normal(left: Tensor, right: Tensor, problem_data: ProblemData, axis: int) -> Waves:
    (behind,), (ahead,), half = left, right, _half_coefficient(problem_data, axis)
    waves, speeds = [[ahead - behind]], [half * (behind + ahead)]
    (to_left,), (to_right,) = upwinded(speeds, waves)
    # In a transonic rarefaction q is 0 at the interface, and so is the flux.
    is_transonic = (behind < 0) & (ahead > 0)
    to_left = torch.where(is_transonic, -half * behind**2, to_left)
    to_right = torch.where(is_transonic, half * ahead**2, to_right)
    return waves, speeds, [to_left], [to_right]


def _across(
    left: Tensor, right: Tensor, fluctuation: Tensor, problem_data: ProblemData, axis: int
) -> Parts:
    speed = _half_coefficient(problem_data, axis) * (left[0] + right[0])
    return upwinded([speed], [list(fluctuation)])


burgers = RiemannSolver(_normal, _across, name="burgers")

"""Linear acoustics in any dimension: q is the pressure and the velocity along each axis."""

from collections.abc import Callable

from torch import Tensor

from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.riemann.vectors import Parts, ProblemData, Vector, Waves, scaled

# From a cell's aux and the problem's data, its impedance and its speed of sound.
Medium = Callable[[Tensor, ProblemData], tuple[Tensor, Tensor]]


def _wave(jump: Tensor, axis: int, sign: int, near: Tensor, far: Tensor) -> Vector:
    """Return the wave that leaves a jump towards `sign`, from impedance `near` into `far`."""
    strength = (sign * jump[0] + near * jump[1 + axis]) / (near + far)
    velocity = [strength if other == axis else 0 for other in range(len(jump) - 1)]
    return [sign * strength * far, *velocity]


def _in_medium(medium: Medium, name: str) -> RiemannSolver:
    def normal(
        left: Tensor,
        right: Tensor,
        aux_left: Tensor,
        aux_right: Tensor,
        problem_data: ProblemData,
        axis: int,
    ) -> Waves:
        (z_left, c_left), (z_right, c_right) = (
            medium(cell, problem_data) for cell in (aux_left, aux_right)
        )
        back = _wave(right - left, axis, -1, z_right, z_left)
        forth = _wave(right - left, axis, +1, z_left, z_right)
        return [back, forth], [-c_left, c_right], scaled(-c_left, back), scaled(c_right, forth)

    def across(
        left: Tensor,
        right: Tensor,
        fluctuation: Tensor,
        aux_below: Tensor,
        aux: Tensor,
        aux_above: Tensor,
        problem_data: ProblemData,
        axis: int,
    ) -> Parts:
        (z_below, c_below), (z, _), (z_above, c_above) = (
            medium(cell, problem_data) for cell in (aux_below, aux, aux_above)
        )
        down = _wave(fluctuation, axis, -1, z, z_below)
        up = _wave(fluctuation, axis, +1, z, z_above)
        return scaled(-c_below, down), scaled(c_above, up)

    return RiemannSolver(normal, across, name=name)


# The impedance and the speed of sound are zz and cc in `problem_data`.
acoustics = _in_medium(lambda aux, data: (data["zz"], data["cc"]), "acoustics")
# aux holds the impedance and the speed of sound.
acoustics_by_impedance = _in_medium(lambda aux, _: (aux[0], aux[1]), "acoustics_by_impedance")
# aux holds the density and the speed of sound.
acoustics_by_density = _in_medium(lambda aux, _: (aux[0] * aux[1], aux[1]), "acoustics_by_density")

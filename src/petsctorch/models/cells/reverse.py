"""What a way of going back over the cells' steps provides, compiled or eager.

A step is undone by the transpose of its stages, at its own length. In the terms of `Rosenbrock`,
with the adjoint λ of the new state, and from the last stage to the first,

    (I / (gamma h) - J)ᵀ u_i = m_i λ + Σ_j (a_ji v_j + c_ji u_j / h),    v_i = f_y(stage i)ᵀ u_i,

where j > i, and m_i is the weight of k_i in the new state. The gradient gains that of

    Σ_i u_i · (f(stage i) + J k_i + drift_i h f_t)

at fixed u and k, which takes second derivatives of f. The same is done for the embedded method's
difference from this one, which estimates the gradient's error.
"""

from dataclasses import dataclass
from typing import Protocol

import torch

from petsctorch.models.cell_inputs import Inputs
from petsctorch.models.cells.tape import Tape

VALUE, ERROR, SIZE = range(3)
# An adjoint that fades keeps this share of its largest size. So does a sum whose terms cancel, as
# those of a conserved total do: for its size, each species' term is scaled by `uneven`.
FADED = 1e-3


def uneven(species: int) -> list[float]:
    return [FADED * (0.5 + (0.618034 * i) % 1) for i in range(species)]


@dataclass
class Gradient:
    """VALUE, ERROR and SIZE of each derivative, summed over the steps that have been undone.

    Attributes:
        cells: (cells, 3, m), contiguous: by the state, by the chosen columns of the inputs, and by
            the weights unless they are pooled.
        pooled: (3, weights or 0), where only the sum over the cells is known.
    """

    cells: torch.Tensor
    pooled: torch.Tensor


class Reverse(Protocol):
    """
    Attributes:
        width, pooled: The lengths of a `Gradient`'s rows.
        can_jump: Whether the rates might jump at a threshold that depends on a variable.
        can_jump_in_time: Whether such a threshold might also depend on the time.
        takes_stand_in: Whether `sweep` can tell what depends on a slope that is not finite.
    """

    width: int
    pooled: int
    can_jump: bool
    can_jump_in_time: bool
    takes_stand_in: bool

    def rates(self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs) -> torch.Tensor: ...

    def sweep(
        self, tape: Tape, ends: torch.Tensor, inputs: Inputs, gradient: Gradient, stand_in: float
    ) -> None:
        """Undo the steps on the tape, after which the cells had the (cells, n) states `ends`.

        A slope that is not finite counts as `stand_in`. Unless that is NaN, a species that a step
        has used up is taken to be zero whatever came before.
        """

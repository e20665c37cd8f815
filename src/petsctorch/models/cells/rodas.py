"""The Rosenbrock method that advances the cells."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rosenbrock:
    """A stiffly accurate method for y' = f(t, y), with the Jacobian J. Stage i solves

        (I / (gamma h) - J) k_i = f(t + nodes_i h, y + Σ a_ij k_j) + Σ c_ij k_j / h + drift_i h f_t

    with sums over j < i. The last k is the error estimate, and added to the last stage's argument
    it gives the new state.
    """

    gamma: float
    nodes: tuple[float, ...]
    drift: tuple[float, ...]
    a: tuple[tuple[float, ...], ...]
    c: tuple[tuple[float, ...], ...]

    @property
    def stages(self) -> int:
        return len(self.nodes)


_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)

# Order 4 with an embedded method of order 3, and L-stable. E. Hairer and G. Wanner, Solving
# Ordinary Differential Equations II, 2nd edition, Springer, 1996: the code RODAS.
RODAS4 = Rosenbrock(
    gamma=0.25,
    nodes=(0.0, 0.386, 0.21, 0.63, 1.0, 1.0),
    drift=(0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0),
    a=(
        (),
        (1.544,),
        (0.9466785280815826, 0.2557011698983284),
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        _FIFTH,
        (*_FIFTH, 1.0),
    ),
    c=(
        (),
        (-5.6688,),
        (-2.430093356833875, -0.2063599157091915),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
        (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
        (
            8.083246795921522,
            -7.981132988064893,
            -31.52159432874371,
            16.31930543123136,
            -6.058818238834054,
        ),
    ),
)

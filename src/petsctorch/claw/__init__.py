"""PyClaw in parallel: `import petsctorch.claw as pyclaw` and run the script under `mpiexec`.

Importing this package starts MPI and PETSc but not torch. From then on an uncaught exception on
one rank ends the whole job, and only rank 0 logs progress.
"""

from petsctorch._extras import naming_missing_extra

with naming_missing_extra():
    from clawpack.pyclaw import BC, Dimension, limiters, util
    from clawpack.pyclaw.limiters import tvd

    from petsctorch.claw import plot
    from petsctorch.claw.cfl import CFL
    from petsctorch.claw.classic import ClawSolver1D, ClawSolver2D, ClawSolver3D
    from petsctorch.claw.controller import Controller, log_on_first_rank_only
    from petsctorch.claw.forks import give_children_their_own_domains
    from petsctorch.claw.geometry import Domain, Patch
    from petsctorch.claw.implicit_source import ImplicitSource
    from petsctorch.claw.riemann import RiemannSolver
    from petsctorch.claw.riemann.hll import hll_solver
    from petsctorch.claw.sharpclaw import SharpClawSolver1D, SharpClawSolver2D, SharpClawSolver3D
    from petsctorch.claw.solution import Solution
    from petsctorch.claw.state import State
    from petsctorch.runtime.together import abort_on_uncaught_exception

__all__ = [
    "BC",
    "CFL",
    "ClawSolver1D",
    "ClawSolver2D",
    "ClawSolver3D",
    "Controller",
    "Dimension",
    "Domain",
    "ImplicitSource",
    "Patch",
    "RiemannSolver",
    "SharpClawSolver1D",
    "SharpClawSolver2D",
    "SharpClawSolver3D",
    "Solution",
    "State",
    "hll_solver",
    "limiters",
    "plot",
    "tvd",
    "util",
]

abort_on_uncaught_exception()
log_on_first_rank_only()
give_children_their_own_domains()

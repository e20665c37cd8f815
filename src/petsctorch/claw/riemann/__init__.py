"""Riemann solvers as pointwise torch functions. Importing this package does not load torch."""

from petsctorch.claw.riemann.contract import RiemannSolver

__all__ = ["RiemannSolver"]

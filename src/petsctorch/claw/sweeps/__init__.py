"""Finite-volume steps for a Riemann solver in torch. Importing this package loads torch.

The methods, `classic.py` and `sharpclaw.py`, are formulas on a `Stencil`. Its stages run fused, row
by row, on the CPU, and one after another in Triton or plain torch.
"""

from petsctorch.claw.sweeps.methods import Classic, SharpClaw
from petsctorch.claw.sweeps.stepper import Sweeps

__all__ = ["Classic", "SharpClaw", "Sweeps"]

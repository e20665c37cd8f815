"""Whole PyClaw steps on a device, for the part of `scripts/gpu-check` that has PETSc."""

import numpy as np

from petsctorch.bench._claw_kernels import CASES, blast
from petsctorch.bench._claw_problem import OURS
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn


def problem_on(case, kernels, device="cpu"):
    solver, solution = blast(OURS, case, kernels)
    solver.device = device
    return solver, solution


def pyclaw_matches_its_fortran(device, cases=None):
    for case in cases or [case._replace(cells=24) for case in CASES.values()]:
        results = []
        for kernels, where in (("Fortran", "cpu"), ("Torch", device)):
            solver, solution = problem_on(case, kernels, where)
            solver.evolve_to_time(solution, 0.02)
            results.append(solution.q)
        assert solver.kernel_language == "Torch"
        # SharpClaw's weights amplify a difference in the last bit.
        tolerance = 1e-12 if case.kind == "ClawSolver" else 1e-8
        np.testing.assert_allclose(*results, rtol=0, atol=tolerance)


def race_with_the_host(device, cases=CASES, steps=10):
    """Time runs from one output to the next, so with the copies at their ends."""
    method = f"Runs of {steps} fixed steps, from the host's arrays and back to them; median of 3."
    table = Table("Million cells a second in PyClaw, on torch kernels", method, [])
    for name, case in cases.items():

        def run(where, case=case):
            solver, solution = problem_on(case, "Torch", where)
            solver.dt_variable = False
            return lambda: solver.evolve_to_time(solution, solution.t + steps * solver.dt)

        seconds = time_in_turn({"device": run(device), "one_core": run("cpu")}, rounds=3)
        millions = steps * case.cells**case.num_dim / 1e6
        table.rows.append({"case": name} | {key: millions / each for key, each in seconds.items()})
    return table

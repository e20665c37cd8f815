"""Solve a model's algebraic equations for a state, and bring their rows to a useful size."""

import contextlib

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.models.pde.rows import Rows
from petsctorch.models.stepping.system import by_cell
from petsctorch.solvers.database import reason_name

# In a step this short the other unknowns stand still, in any unit of time.
INSTANT = 2.0**-500
_TIGHT, _LOOSEST = 1e-12, 1e-7


def settle(system: Rows, ts: PETSc.TS, time: float, v: PETSc.Vec, span: float) -> None:
    """Change the algebraic unknowns in `v`, with a linear solver like that of `ts`. Collective."""
    inertia, comm = system.inertia, ts.comm.tompi4py()
    assert inertia is not None and system.jacobian is not None
    system.weights = torch.ones_like(inertia)
    system.fill_jacobian(time, v, 0.0)
    largest = torch.zeros(inertia.shape[1], dtype=torch.float64)
    for (_, row, _), entry in system.jacobian.entries.items():
        own = entry.abs().nan_to_num(0, 0)
        if len(inertia) > 1:
            own = own * (1 - inertia[:, row]).view(own.shape)
        largest[row] = max(largest[row], own.max().cpu())
    comm.Allreduce(MPI.IN_PLACE, largest.numpy(), MPI.MAX)
    scales = 1 / largest.where(largest > 0, 1.0).to(inertia.device)
    system.weights = scales.where(inertia == 0, INSTANT)

    with contextlib.ExitStack() as stack:
        snes, start, residual = PETSc.SNES().create(comm), v.copy(), v.duplicate()
        for each in (snes, start, residual):
            stack.callback(each.destroy)

        def rows(_: PETSc.SNES, x: PETSc.Vec, out: PETSc.Vec) -> None:
            system.balance(time, x, out)
            held = by_cell(x, "r") - by_cell(start, "r")
            by_cell(out, "rw").copy_(held.where(inertia != 0, -by_cell(out, "r")))

        snes.setFunction(rows, residual)
        matrix = system.jacobian.matrix
        snes.setJacobian(lambda _, x, *mats: system.fill_jacobian(time, x, 1 / INSTANT), matrix)
        ksp = snes.getKSP()
        ksp.setOptionsPrefix(ts.getOptionsPrefix())
        if isinstance(dm := ts.getDM(), PETSc.DMDA):
            ksp.setDM(dm)  # The SNES keeps a DM of its own, or it would take the TS's callbacks.
            ksp.setDMActive(PETSc.KSP.DMActive.ALL, False)
        ksp.setFromOptions()
        size = comm.allreduce(float((by_cell(v, "r") * (1 - inertia)).square().sum())) ** 0.5
        rows(snes, v, residual)
        size += residual.norm()
        snes.setTolerances(rtol=0, atol=_TIGHT * size + 1e-300, stol=0)
        snes.solve(None, v)
        reason, left = snes.getConvergedReason(), snes.getFunctionNorm()
        by_cell(v, "rw").copy_(by_cell(start, "r").where(inertia != 0, by_cell(v, "r")))
    system.weights = (scales / span).where(inertia == 0, 1.0)
    if not (reason > 0 or left <= _LOOSEST * size):
        raise ArithmeticError(
            f"the algebraic equations could not be solved at t = {time:g} "
            f"({reason_name(PETSc.SNES.ConvergedReason, reason)}); they must determine the species "
            "whose capacity is 0, and those may need better initial values"
        )

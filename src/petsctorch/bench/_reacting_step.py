"""One implicit step of five reacting species, and a race of solvers on it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.grid.grid import Grid
from petsctorch.solvers.mat.stencil.matrix import StencilMatrix

SPECIES = 5
TOLERANCE = 1e-8
_MOST_ITERATIONS = 400
_PREFIX = "race_"
# On a grid of half the side, what is this much slower than the best has no chance.
_HOPELESS = 2


def diffusion_terms(weights: tuple[float, ...]) -> dict[tuple[int, ...], Any]:
    """Return the stencil of minus the Laplacian with a weight for each axis, zero outside."""
    steps = np.eye(len(weights), dtype=int)
    return {(0,) * len(weights): 2.0 * sum(weights)} | {
        tuple(sign * step): -weight
        for step, weight in zip(steps, weights, strict=True)
        for sign in (-1, 1)
    }


def _varying_diffusion(grid: Grid, weights: tuple[float, ...]) -> dict[tuple[int, ...], Any]:
    """Return the same with a factor from 1/3 to 3 for each face and species."""
    terms: dict[tuple[int, ...], Any] = {(0, 0, 0): 0}
    for axis, (step, weight) in enumerate(zip(np.eye(3, dtype=int), weights, strict=True)):
        shape = (*np.add(grid.sizes, step)[::-1], SPECIES)
        faces = weight * 3 ** np.random.default_rng(axis).uniform(-1, 1, shape)
        for sign, unused in ((-1, -1), (1, 0)):
            own = np.delete(faces, unused, 2 - axis)[grid.slices]
            terms[tuple(sign * step)] = -own
            terms[0, 0, 0] += own
    return terms


def reacting_step(
    side: int, c: float, layers: int | None = None, *, varying: bool = False, across: float = 1
) -> StencilMatrix:
    """Return identity + rates + diffusion of weight (across, across, c), on any number of ranks.

    In each cell every species turns into every other, at a random rate of up to 200.
    """
    grid = Grid((side, side, layers or side))
    planes, *in_plane = grid.slices
    rates = np.stack(
        [
            np.random.default_rng(z).uniform(0, 200, (side, side, SPECIES, SPECIES))[*in_plane]
            for z in range(planes.start, planes.stop)
        ]
    )
    weights = across, across, c
    terms = _varying_diffusion(grid, weights) if varying else diffusion_terms(weights)
    losses = 1 + terms[0, 0, 0] + rates.sum(axis=-2)
    terms[0, 0, 0] = losses[..., None] * np.eye(SPECIES) - rates
    return StencilMatrix(grid, terms, dof=SPECIES)


def in_all_formats(stencil: StencilMatrix) -> dict[str, PETSc.Mat]:
    # Not `to_aij`'s own result, which also holds a map for refreshing its values.
    sizes, rows = stencil.getSizes(), stencil.to_aij().getValuesCSR()
    aij = PETSc.Mat().createAIJ(sizes, bsize=SPECIES, csr=rows, comm=stencil.comm)
    stencil._stencil.layout.attach_to(aij)
    return {"stencil": stencil, "AIJ": aij, "BAIJ": aij.convert("baij", PETSc.Mat())}


@dataclass(frozen=True)
class Entrant:
    """A preconditioner's options, without prefix, with a matrix format and a Krylov method."""

    name: str
    options: str
    matrix: str
    method: str = "gmres"
    # The preconditioner's own matrix format, and what finishes it once it has read its options.
    second_matrix: str | None = None
    prepare: Callable[[PETSc.PC], None] | None = None

    def __str__(self) -> str:
        return f"{self.name}, {self.matrix}, {self.method}"


@dataclass(frozen=True)
class Outcome:
    seconds: float  # set-up and solve; infinite without convergence
    set_up_seconds: float
    iterations: int


def ours(name: str, matrix: str, precision: str = "full") -> Entrant:
    options = f"-pc_type python -pc_python_type petsctorch.{name} -pc_torch_precision {precision}"
    return Entrant(name if precision == "full" else f"{name} ({precision})", options, matrix)


def stock_entrants() -> list[Entrant]:
    ilu = "-pc_type ilu -" if PETSc.COMM_WORLD.size == 1 else "-pc_type bjacobi -sub_"
    hypre = [Entrant("hypre", "-pc_type hypre", "AIJ")] * PETSc.Sys.hasExternalPackage("hypre")
    return [
        Entrant("pbjacobi", "-pc_type pbjacobi", "AIJ"),
        Entrant("pbjacobi", "-pc_type pbjacobi", "BAIJ"),
        *(
            Entrant(f"ILU({levels})", f"{ilu}pc_factor_levels {levels}", matrix)
            for levels in range(3)
            for matrix in ("AIJ", "BAIJ")
        ),
        Entrant("SOR", "-pc_type sor", "AIJ"),
        Entrant("SOR", "-pc_type sor", "BAIJ"),
        Entrant("GAMG", "-pc_type gamg", "AIJ"),
        *hypre,
    ]


def set_up(entrant: Entrant, mat: PETSc.Mat, second: PETSc.Mat | None = None) -> PETSc.KSP:
    """Return a new KSP that is set up, and stops on the unpreconditioned residual."""
    database = PETSc.Options()
    database.prefixPush(_PREFIX)
    database.insertString(f"{entrant.options} -ksp_type {entrant.method}")
    database.prefixPop()
    ksp = PETSc.KSP().create(mat.comm)
    ksp.setOptionsPrefix(_PREFIX)
    if dm := mat.getDM():
        ksp.getPC().setDM(dm)
    ksp.setOperators(mat, second)
    ksp.setFromOptions()
    if entrant.prepare:
        entrant.prepare(ksp.getPC())
    ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
    ksp.setTolerances(rtol=TOLERANCE, max_it=_MOST_ITERATIONS)
    ksp.setUp()
    ksp.setUpOnBlocks()
    for name in database.getAll():
        if name.startswith(_PREFIX):
            database.delValue(name)
    return ksp


def timed(entrant: Entrant, matrices: Mapping[str, PETSc.Mat]) -> Outcome:
    """Time a new solver on a seeded random right-hand side. Collective."""
    mat, world = matrices[entrant.matrix], MPI.COMM_WORLD
    x, b = mat.createVecs()
    b.array[:] = np.random.default_rng(world.rank).random(b.getLocalSize())
    mat.assemble()  # Drops the inverted diagonal that SOR and pbjacobi leave in the Mat.
    world.Barrier()
    start = time.perf_counter()
    ksp = set_up(entrant, mat, matrices.get(entrant.second_matrix or ""))
    ready = time.perf_counter()
    ksp.solve(b, x)
    seconds = world.allreduce(time.perf_counter() - start, MPI.MAX)
    converged = (mat @ x - b).norm() <= 1.01 * TOLERANCE * b.norm()
    outcome = Outcome(seconds if converged else np.inf, ready - start, ksp.its)
    ksp.destroy()
    PETSc.garbage_cleanup()
    return outcome


def under_both_methods(entrants: list[Entrant]) -> list[Entrant]:
    return [replace(e, method=method) for e in entrants for method in ("gmres", "bcgs")]


def stock_contenders(side: int, c: float, varying: bool) -> list[Entrant]:
    """Return the stock solvers that have a chance on `side`³, judged on half that side."""
    matrices = in_all_formats(reacting_step(side // 2, c, varying=varying))
    seconds: dict[Entrant, float] = {}
    for entrant in stock_entrants():
        for variant in under_both_methods([entrant]):
            outcome = timed(variant, matrices)
            seconds[variant] = outcome.seconds
            set_up_seconds = MPI.COMM_WORLD.bcast(outcome.set_up_seconds)
            if set_up_seconds > _HOPELESS * min(seconds.values()):
                break  # No Krylov method can make up for that.
    return [entrant for entrant in seconds if seconds[entrant] <= _HOPELESS * min(seconds.values())]


def race(
    teams: Mapping[str, list[Entrant]], matrices: Mapping[str, PETSc.Mat]
) -> dict[str, tuple[Entrant, Outcome]]:
    """Return each team's fastest entrant, and the best of its three runs, taken in turn."""
    heats: dict[Entrant, Outcome] = {}
    for entrant in dict.fromkeys(entrant for team in teams.values() for entrant in team):
        if "petsctorch" in entrant.options and entrant.method != "bcgs":
            timed(entrant, matrices)  # Compiles.
        heats[entrant] = timed(entrant, matrices)
    winners = {name: min(team, key=lambda e: heats[e].seconds) for name, team in teams.items()}
    if failed := [name for name, entrant in winners.items() if heats[entrant].seconds == np.inf]:
        raise ArithmeticError(f"no solver converged for {', '.join(failed)}")
    for _ in range(2):
        for entrant in dict.fromkeys(winners.values()):
            heats[entrant] = min(heats[entrant], timed(entrant, matrices), key=lambda o: o.seconds)
    return {name: (entrant, heats[entrant]) for name, entrant in winners.items()}

"""Multigrid beside PETSc's best tuned solver: time, iterations and memory, on 1 and 2 ranks."""

from collections.abc import Sequence

from petsctorch.bench._launch import caller_for
from petsctorch.bench._table import Table

CASES = ("constant", "log-normal", "channels", "reacting", "growth")

_RACE = "petsctorch.bench._multigrid_race"
_PROBLEMS = (
    "constant and log-normal: diffusion on 128³ cells, with K = 1 or an independent ln K of "
    "deviation 2 in each. channels: 60 × 220 × 85 cells, 10 times thinner in z, with a contrast "
    "of 1e6. reacting: an implicit step of 5 species on 64³ cells, with a diffusion weight of 100."
)


def run(quick: bool, cases: Sequence[str] = CASES) -> list[Table]:
    problems = [case for case in cases if case != "growth"]
    if quick and len(problems) > 1:
        problems = problems[:1]
    call = caller_for(quick)
    tables = []
    if problems:
        parts = [
            call(_RACE, "measure", ranks=ranks, cases=problems, side=16 if quick else 128)
            for ranks in ([1] if quick else [1, 2])
        ]
        times, memory = ([row for part in parts for row in part[at]] for at in range(2))
        tables += [
            Table(
                "Time to solution",
                f"{_PROBLEMS} Set-up and solve to a true relative residual of 1e-8, by CG or for "
                "the species by flexible BiCGStab, with one thread a rank; the best of two runs in "
                "turn. "
                "The stock solver is the faster of the two that won a search of PCMG's, "
                "BoomerAMG's and PFMG's settings. Its coarse or structured matrices, where it "
                "needs them, are assembled before the clock starts.",
                times,
            ),
            Table(
                "Memory",
                "Live heap of each preconditioner after one iteration, without the matrix, on one "
                "rank. BoomerAMG has aggressive coarsening, which is its leanest setting here.",
                memory,
            ),
        ]
    if "growth" in cases:
        sides = [8, 16] if quick else [32, 64, 128, 256]
        method = "The constant case from a stencil matrix, on one rank; one run."
        tables.append(Table("Growth", method, call(_RACE, "growth", sides=sides)))
    return tables

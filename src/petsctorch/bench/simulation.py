"""ReactionDiffusion against the same cases written by hand in petsc4py."""

from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table

_CELLS = {"gray-scott": 512, "thin-layer": 64}


def run(quick: bool) -> list[Table]:
    rows = []
    for case, cells in _CELLS.items():
        size = {"cells": 12, "steps": 2} if quick else {"cells": cells, "steps": 10}
        found = [
            in_new_process(
                "petsctorch.bench._simulation_race", "race", ranks=n, case=case, quick=quick, **size
            )
            for n in ([2] if quick else [1, 2])
        ]
        rows += [row | {"scaling": found[0]["seconds"] / row["seconds"]} for row in found]
    method = (
        "Ten fixed steps, one thread a rank: Crank-Nicolson on 512² for Gray-Scott; BDF2 on "
        "64×64×32 from t = 1 to 3 for thin-layer. "
        "Each side uses the solver that was fastest on the first step. "
        "Newton ends at a relative residual of 1e-8. Imports, compilation and the baseline's "
        "preallocation are not timed. Scaling is our time on the first row over this row's."
    )
    return [Table("Whole simulations", method, rows)]

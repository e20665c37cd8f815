"""What -ksp_view says of a Multigrid's levels."""

from collections.abc import Collection

from petsctorch.kernels.multigrid import PointFactors
from petsctorch.kernels.narrow import describe_storage
from petsctorch.solvers.pc.grid import AXES
from petsctorch.solvers.pc.multigrid.hierarchy import Hierarchy
from petsctorch.solvers.pc.multigrid.levels import Level


def describe(
    hierarchy: Hierarchy, dim: int, twice: Collection[int], sweeps: int, fetches_planes: bool
) -> list[str]:
    """Return lines of text. `twice` has the depths that a cycle visits twice."""
    first, finest = hierarchy.first, hierarchy.levels[0].operator
    order, stored = first.order, describe_storage(finest.links.data.dtype)
    symmetry = "symmetric" if first.is_symmetric else "unsymmetric"
    lines = [
        f"{'W' if twice else 'V'}-cycle, with {sweeps} sweep(s) each way",
        f"{finest.pattern.size} rows at each point; {symmetry} links between points, in {stored}",
    ]
    for depth, level in enumerate(hierarchy.levels):
        sizes = (level.placement.layout.sizes[order.index(axis)] for axis in range(dim))
        offsets = {key.offset for key in level.operator.pattern.keys}
        lines.append(
            f"level {depth}: {' x '.join(map(str, sizes))} points, {len(offsets)}-point "
            f"stencil, on {level.placement.busy_ranks} rank(s); "
            + _method(level, AXES[order[0]] if order[0] < dim else None)
            + (", visited twice" if depth in twice else "")
        )
    if first.is_transposed:
        lines.append("the levels are those of the transpose, as suits a conservative flow")
    if first.scales:
        lines.append("rows of boundary conditions are scaled to match their neighbours")
    if fetches_planes or first.entry.sends_messages:
        lines.append("the ranks do not own whole lines, so each apply moves its vectors")
    return lines


def _method(level: Level, along: str | None) -> str:
    if not level.plan.axes:
        return "solved"
    coarsening = "merged" if level.plan.aggregates else "interpolated"
    if isinstance(factors := level.factors, PointFactors):
        return f"{factors.stages} Chebyshev steps of block Jacobi, {coarsening}"
    if level.plan.by_points:
        return f"block ILU(0) on each rank, {coarsening}"
    return f"Gauss-Seidel by lines along {along}" if along else "Gauss-Seidel by points"

"""One multigrid cycle, as a flat list of bound kernels and exchanges.

PETSc's PCMG would add a Mat, a KSP and Vecs to each level, with passes of its own over them and
five calls back into Python. That costs more than a tenth of the cycle.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from petsctorch.codegen.triton.replay import replayed
from petsctorch.codegen.waves import in_waves
from petsctorch.kernels.multigrid import DirectSolver, LineSmoother, Step, copy_step
from petsctorch.solvers.pc.multigrid.hierarchy import Hierarchy
from petsctorch.solvers.pc.multigrid.levels import Level

# A level is visited twice only if it is this many times smaller than the last such level,
_SHRUNK = 3
# and not so small that the calls would cost more than the work.
_FEWEST_UNKNOWNS = 1000
# Left to choose, the cycle does so where interpolation is poor: across jumps, and in a strong flow.
_ROUGH = 0.2
# Noise that averages out on the way down needs no such help.
_PERSISTENT = 0.8
# A second visit would square the errors of a cycle that diverges, which these links hint at.
_WRONG_SIGNS = 0.01


def visited_twice(hierarchy: Hierarchy, kind: str) -> frozenset[int]:
    """Return the levels that each visit to the level above visits twice, in a cycle of `kind`."""
    levels, found = hierarchy.levels, set[int]()
    is_scalar = levels[0].operator.pattern.size == 1
    roughness = {depth: each.roughness for depth, each in hierarchy.strengths.items()}
    top = next(iter(hierarchy.strengths.values()))
    is_safe = is_scalar and (hierarchy.first.is_symmetric or top.wrong_signs < _WRONG_SIGNS)
    last, rough = levels[0].unknowns, max(_ROUGH, _PERSISTENT * top.roughness)
    for depth, level in enumerate(levels[:-1]):
        pays = is_safe and depth > 1 and roughness.get(depth, 0) > rough
        is_wanted = kind == "w" or (kind == "auto" and pays)
        if is_wanted and _FEWEST_UNKNOWNS <= level.unknowns <= last / _SHRUNK:
            found, last = found | {depth}, level.unknowns
    return frozenset(found)


def _visits(
    levels: Sequence[Level], dtype: torch.dtype, sweeps: int, twice: frozenset[int], transpose: bool
) -> list[Step]:
    """Return the steps that set the first level's x from its b.

    The second half mirrors the first, so the transposed matrix gives the transposed cycle.
    """
    smoothers = [level.smoother(dtype) for level in levels]
    last = smoothers[-1]
    assert isinstance(last, LineSmoother | DirectSolver)
    visits = last.solving(transpose)  # all that one visit from above does to a level
    for depth in reversed(range(len(levels) - 1)):
        smoother, below, descent = smoothers[depth], smoothers[depth + 1], levels[depth].descent
        assert descent is not None and not isinstance(smoother, DirectSolver)
        round_trip = [
            *descent.restriction(smoother, below.b),
            *visits,
            *descent.prolongation(below.x, smoother),
            *smoother.after(sweeps, transpose),
        ]
        visits = smoother.before(sweeps, transpose, from_zero=True) + round_trip
        if depth in twice:
            visits += smoother.before(sweeps, transpose, from_zero=False) + round_trip
    return visits


class BoundCycle:
    """A whole cycle on a hierarchy, from one of the matrix's vectors to another. Collective.

    Args:
        dtype: Of the vectors that points smooth; float32 only if `hierarchy.narrow()`.
    """

    @torch.inference_mode(False)  # Or its vectors could not be written outside that mode.
    def __init__(
        self,
        hierarchy: Hierarchy,
        dtype: torch.dtype,
        sweeps: int,
        twice: frozenset[int],
        transpose: bool,
    ) -> None:
        first, top = hierarchy.first, hierarchy.levels[0].smoother(dtype)
        steps = _visits(hierarchy.levels, dtype, sweeps, twice, transpose != first.is_transposed)
        if scales := first.scales:
            steps = steps + scales.scaling(top.x) if transpose else scales.scaling(top.b) + steps
        if first.given.comm.size == 1:  # A graph can hold no message. A set-up may move factors.
            steps = replayed(steps, lambda: hierarchy.updates, top.x.data)
        self._source: dict[str, Tensor] = {}
        self._out: dict[str, Tensor] = {}
        self._comm, self._is_narrow = first.given.comm, dtype == torch.float32
        space, source, out = hierarchy.levels[0].operator.space, self._source, self._out
        self._factors = torch.ones(2, dtype=torch.float64, device=space.device)
        shape = *first.given.layout.shape, len(top.x.data)
        if all(space.box) and not first.entry.sends_messages:
            into, back = self._factors.split(1)
            steps.insert(0, copy_step(space, top.b, "source", source, into, first.order))
            steps.append(copy_step(space, top.x, "out", out, back, first.order))
        else:
            move = first.entry
            steps.insert(0, lambda: move.forward(_planes(source["source"], shape), top.b.owned))
            steps.append(lambda: move.back(_planes(out["out"], shape), top.x.owned))
        self._steps = in_waves(steps)

    def __call__(self, source: Tensor, out: Tensor) -> None:
        """The two are flat and contiguous, and may be one."""
        if self._is_narrow:  # A power of two brings any units into float32's range.
            exponent = math.frexp(self._comm.allreduce(float(source.dot(source))))[1] // 2
            self._factors.numpy()[:] = 2.0**-exponent, 2.0**exponent
        self._source["source"], self._out["out"] = source, out
        try:
            for step in self._steps:
                step()
        finally:
            self._source.clear()
            self._out.clear()


def _planes(vector: Tensor, shape: tuple[int, ...]) -> Tensor:
    return vector.view(shape).permute(3, 0, 1, 2)

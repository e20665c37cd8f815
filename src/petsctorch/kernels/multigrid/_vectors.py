"""Copy a caller's vectors to and from planes, in steps that can join a wave."""

import dataclasses

import torch
from torch import Tensor

from petsctorch.kernels.multigrid._formulas import Reader, Results, bind
from petsctorch.kernels.multigrid._planes import HERE, Planes, Space, Step, Triple, in_planes


def copy_step(
    space: Space,
    planes: Planes,
    name: str,
    vectors: dict[str, Tensor],
    factor: Tensor,
    order: Triple,
) -> Step:
    """Return the step that reads `vectors["source"]` into `planes`, or writes `vectors["out"]`.

    `name` says which. The vector is contiguous, with a point's unknowns side by side, and axis k of
    the planes is its axis `order[k]`. The values are multiplied by the one number in `factor`.
    """
    count, window = len(planes.data), planes.at(space.box)
    shape = [len(space.box[order.index(axis)]) for axis in (2, 1, 0)]
    vector = torch.empty((*shape, count), dtype=torch.float64, device="meta")
    # The loop over the planes' rows comes next to that over the vector's, so both stay cached.
    loops = sorted(range(3), key=lambda axis: (order[axis] == 0, axis == 0, -axis))
    window = window.turned([2 - axis for axis in loops])
    vector = vector.permute(*(2 - order[axis] for axis in loops), 3)
    sources = dict.fromkeys(("source", "out"), window) | {"factor": in_planes(factor)}
    kernel = bind(_multiplied, count, **sources | {name: in_planes(vector.unbind(-1))})
    if order[0]:
        return lambda: kernel(**vectors)
    return dataclasses.replace(space.layered([kernel], space.box, HERE), given=vectors)


def _multiplied(read: Reader, count: int) -> Results:
    return {("out", plane): read("factor") * read("source", plane) for plane in range(count)}

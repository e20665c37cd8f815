"""Copy a caller's vectors to and from planes, in steps that can join a wave."""

import dataclasses

import torch
from torch import Tensor

from petsctorch.codegen.waves import Layered
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind
from petsctorch.kernels.multigrid._planes import HERE, Planes, Space, in_planes, shape_of


def copy_step(
    space: Space, planes: Planes, name: str, vectors: dict[str, Tensor], factor: Tensor
) -> Layered:
    """Return the step that reads `vectors["source"]` into `planes`, or writes `vectors["out"]`.

    `name` says which. The vector is contiguous, with a point's unknowns side by side. The values
    are multiplied by the one number in `factor`.
    """
    count = len(planes.data)
    vector = torch.empty((*shape_of(space.box), count), dtype=torch.float64, device="meta")
    sources = dict.fromkeys(("source", "out"), planes.at(space.box)) | {"factor": in_planes(factor)}
    kernel = bind(_multiplied, count, **sources | {name: in_planes(vector.unbind(-1))})
    return dataclasses.replace(space.layered([kernel], space.box, HERE), given=vectors)


def _multiplied(read: Reader, count: int) -> Results:
    return {("out", plane): read("factor") * read("source", plane) for plane in range(count)}

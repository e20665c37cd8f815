"""Copy a caller's vectors to and from planes, in steps that can join a wave."""

import torch

from petsctorch.codegen.waves import Layered
from petsctorch.kernels.multigrid._formulas import bind, copied
from petsctorch.kernels.multigrid._planes import HERE, Planes, Space, in_planes, shape_of


def copy_step(space: Space, planes: Planes, name: str, vectors: dict[str, torch.Tensor]) -> Layered:
    """Return the step that reads `vectors["source"]` into `planes`, or writes `vectors["out"]`.

    `name` says which. The vector is contiguous, with a point's unknowns side by side.
    """
    count = len(planes.data)
    vector = torch.empty((*shape_of(space.box), count), dtype=torch.float64, device="meta")
    sources = dict.fromkeys(("source", "out"), planes.at(space.box))
    kernel = bind(copied, count, **sources | {name: in_planes(vector.unbind(-1))})
    return space.layered([kernel], space.box, HERE)._replace(given=vectors)

"""Run a program on every cell of arrays that have a row for each: a box of one line."""

from collections.abc import Mapping

import torch

from petsctorch.codegen.backends import backend_for
from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.program import FLAG, Program

Array = torch.Tensor | float

_MOST_KEPT = 8


def can_run(like: torch.Tensor) -> bool:
    """Say whether programs can be compiled for the device of `like`."""
    return like.is_cpu or backend_for(like) == "triton"


class Cellwise:
    """A program, which is compiled for each layout of its arrays on first use."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._lengths = program.inputs | program.outputs
        self._lengths.pop(FLAG, None)
        self._boxes: dict[tuple[int, ...], Boxwise] = {}

    def __call__(
        self, cells: int, arrays: Mapping[str, Array], flags: torch.Tensor | None = None
    ) -> bool:
        """Write the outputs among `arrays`, and return whether the program's FLAG held in any cell.

        Arrays are contiguous float64, with a row for each cell. An output may be the very memory
        of an input. An input may also be a float, or a vector that all cells share. `flags` is as
        for `Boxwise`.
        """
        axes = {name: getattr(arrays[name], "ndim", 0) for name in self._lengths}
        key = cells, *axes.values()
        if key not in self._boxes:
            if len(self._boxes) == _MOST_KEPT:
                del self._boxes[next(iter(self._boxes))]
            shapes = {
                name: (cells, n)[-axes[name] :] for name, n in self._lengths.items() if axes[name]
            }
            views = {
                name: torch.empty(shape, dtype=torch.float64, device="meta").unbind(-1)
                for name, shape in shapes.items()
            }
            self._boxes[key] = Boxwise(self._program, views)
        return self._boxes[key](flags, **arrays)

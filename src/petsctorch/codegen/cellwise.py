"""Run a program on every cell: in one CPU kernel, or in one Triton launch."""

import importlib
from collections.abc import Callable, Mapping, Sequence

import torch

from petsctorch.codegen.backends import backend_for
from petsctorch.codegen.program import FLAG, Layout, Program

Array = torch.Tensor | float
# Takes the count of cells, the constants with the inputs and outputs, and the flags.
Runner = Callable[[int, Sequence[Array], torch.Tensor | None], bool]


class NotCompiled(Exception):
    """The function must run eagerly after all. A warning has said why."""


def can_run(like: torch.Tensor) -> bool:
    """Say whether programs can be compiled for the device of `like`."""
    return like.is_cpu or backend_for(like) == "triton"


class Cellwise:
    """A program, bound to the device of `like`. It is compiled for each layout on first use."""

    def __init__(self, program: Program, like: torch.Tensor) -> None:
        self._program, self._constants = program, program.constants.to(like.device)
        backend = "triton" if backend_for(like) == "triton" else "cpu"
        self._backend = importlib.import_module(f"petsctorch.codegen.{backend}.cellwise")
        self._runners: dict[tuple[Layout, ...], Runner] = {}

    def __call__(
        self, cells: int, arrays: Mapping[str, Array], flags: torch.Tensor | None = None
    ) -> bool:
        """Write the outputs among `arrays`, and return whether the program's FLAG held in any cell.

        Arrays are contiguous float64, with a row for each cell. An output may be the very memory
        of an input. An input may also be a float, or a vector that all cells share.

        On Triton the host does not wait, so the result is False: a flagged cell has its byte set
        in `flags` instead. If Triton fails, this raises NotCompiled and writes nothing.
        """
        inputs = [arrays[name] for name in self._program.inputs]
        outputs = [arrays[name] for name in self._program.outputs if name != FLAG]
        layouts = tuple(map(_layout, inputs))
        if layouts not in self._runners:
            self._runners[layouts] = self._backend.runner(self._program, layouts)
        return self._runners[layouts](cells, [self._constants, *inputs, *outputs], flags)


def _layout(array: Array) -> Layout:
    if isinstance(array, torch.Tensor):
        return "shared" if array.ndim == 1 else "rows"
    return "number"

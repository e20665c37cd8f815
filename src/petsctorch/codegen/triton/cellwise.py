"""Launch a program on every cell, without waiting for the device."""

import contextlib
import struct
from collections.abc import Sequence

import torch

from petsctorch.codegen.cellwise import Array, NotCompiled, Runner
from petsctorch.codegen.notice import compiling
from petsctorch.codegen.program import FLAG, Layout, Program
from petsctorch.codegen.triton.emitter import CELLS_IN_A_PROGRAM, over_cells
from petsctorch.codegen.triton.launch import or_else, programs_for


def _give_up(*_: object) -> bool:
    raise NotCompiled


def runner(program: Program, layouts: tuple[Layout, ...]) -> Runner:
    kernel, is_first = over_cells(program, layouts), True

    @or_else(_give_up)
    def launch(cells: int, arrays: Sequence[Array], flags: torch.Tensor | None) -> bool:
        nonlocal is_first
        arguments = [each if isinstance(each, torch.Tensor) else _bits(each) for each in arrays]
        more = [flags] if FLAG in program.outputs else []
        with compiling("a function for the GPU") if is_first else contextlib.nullcontext():
            kernel(programs_for(cells, CELLS_IN_A_PROGRAM), *arguments, *more, cells)
        is_first = False
        return False

    return launch


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]

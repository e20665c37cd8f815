"""Launch a program on every cell, without waiting for the device."""

import contextlib
import functools
from collections.abc import Sequence

import torch

from petsctorch.codegen.cellwise import Array, NotCompiled, Runner
from petsctorch.codegen.notice import compiling
from petsctorch.codegen.program import FLAG, Layout, Program, Step
from petsctorch.codegen.triton.emitter import CELLS_IN_A_PROGRAM, argument, emitted
from petsctorch.codegen.triton.launch import Kernel, or_else, programs_for


def _give_up(*_: object) -> bool:
    raise NotCompiled


def runner(program: Program, layouts: tuple[Layout, ...]) -> Runner:
    kernel, is_first = over_cells(program, layouts), True

    @or_else(_give_up)
    def launch(cells: int, arrays: Sequence[Array], flags: torch.Tensor | None) -> bool:
        nonlocal is_first
        arguments = map(argument, arrays)
        more = [flags] if FLAG in program.outputs else []
        with compiling("a function for the GPU") if is_first else contextlib.nullcontext():
            kernel(programs_for(cells, CELLS_IN_A_PROGRAM), *arguments, *more, cells)
        is_first = False
        return False

    return launch


@functools.cache
def over_cells(program: Program, layouts: tuple[Layout, ...]) -> Kernel:
    """Return the kernel of the constants, the inputs, the outputs, the flags and the count."""
    lengths = program.inputs | program.outputs
    layout_of = dict(zip(program.inputs, layouts, strict=True))
    symbols = {name: f"array{n}" for n, name in enumerate(lengths) if name != FLAG}

    def locate(step: Step) -> tuple[Layout, str]:
        layout, symbol = layout_of.get(step.array, "rows"), symbols[step.array]
        row = f" + cell * {lengths[step.array]}" if layout == "rows" else ""
        return layout, symbol if layout == "number" else f"{symbol}{row} + {step.place}"

    return emitted("over_cells", program, list(symbols.values()), (), locate)

"""Launch a program at every point of a box, with one point in each thread."""

import contextlib
import functools
import math
from collections.abc import Sequence

import torch

from petsctorch.codegen.boxwise import Argument, Runner, stepwise
from petsctorch.codegen.notice import compiling
from petsctorch.codegen.program import FLAG, Program, Step
from petsctorch.codegen.streams import Box, Plan
from petsctorch.codegen.triton.emitter import CELLS_IN_A_PROGRAM, Layout, argument, emitted
from petsctorch.codegen.triton.launch import Kernel, or_else, programs_for


def runner(program: Program, plan: Plan, box: Box, constants: torch.Tensor) -> Runner:
    kernel, count, is_first = over_box(program, plan), math.prod(box.shape), True
    table = torch.tensor(box.table(), dtype=torch.int64, device=constants.device)

    @or_else(stepwise(program, plan, box, constants))
    def launch(arguments: Sequence[Argument], flags: torch.Tensor | None) -> bool:
        nonlocal is_first
        more = [flags] * (FLAG in program.outputs)
        with compiling("a function for the GPU") if is_first else contextlib.nullcontext():
            programs, is_first = programs_for(count, CELLS_IN_A_PROGRAM), False
            kernel(programs, constants, table, *map(argument, arguments), *more, count)
        return False

    def run(arguments: Sequence[Argument], flags: torch.Tensor | None) -> bool:
        if flags is not None or FLAG not in program.outputs:
            return launch(arguments, flags)
        flags = table.new_zeros(count, dtype=torch.uint8)
        return launch(arguments, flags) or bool(flags.any())

    return run


@functools.cache
def over_box(program: Program, plan: Plan) -> Kernel:
    """Return the kernel of the constants, a box's table, the arguments, the flags and the count."""
    symbols = {name: f"array{n}" for n, name in enumerate(plan.arguments)}
    sizes = len(plan.reads + plan.writes)
    prologue = [
        f"ny, nx = tl.load(table + {sizes + 1}), tl.load(table + {sizes + 2})",
        "z, y, x = cell // nx // ny, cell // nx % ny, cell % nx",
    ]
    for number, (name, _, step) in enumerate(plan.groups):
        z, y = (f"tl.load(table + {sizes + 3 + 2 * number + axis})" for axis in range(2))
        point = "" if name in plan.shared else f" + (z * {z} + y * {y} + x * {step})"
        prologue.append(f"group{number} = {symbols[name]}{point}")
    moves = plan.entries()

    def locate(step: Step) -> tuple[Layout, str]:
        if step.array in plan.numbers:
            return "number", symbols[step.array]
        stream, group, position = moves[step.operation, step.array, step.place]
        layout: Layout = "shared" if step.array in plan.shared else "rows"
        return layout, f"group{group} + (tl.load(table + {stream}) + {position})"

    return emitted("over_box", program, ["table", *symbols.values()], prologue, locate, plan.dtype)

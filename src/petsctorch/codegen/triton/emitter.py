"""Write a program as a Triton kernel, with one cell or point in each thread."""

import linecache
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import triton.language as tl
from triton.language.extra import libdevice

from petsctorch.codegen.program import CONSTANTS, FLAG, Program, Step
from petsctorch.codegen.triton.launch import Kernel

CELLS_IN_A_PROGRAM = 128

# How an input comes: an entry for each cell, one for all, or one float.
Layout = Literal["rows", "shared", "number"]

# Other functions are CUDA's own, under the same names.
_FORMS = {
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "sqrt", "exp", "log")},
    **{name: f"tl.{name}({{0}})" for name in ("sin", "cos", "erf")},
    "zero": "zeros",
    "one": "zeros + 1",
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "gt": "({0} > {1}).to(zeros.dtype)",
    "ge": "({0} >= {1}).to(zeros.dtype)",
    "eq": "({0} == {1}).to(zeros.dtype)",
    "where": "tl.where({0} == 0, {2}, {1})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}


def argument(array: torch.Tensor | float) -> torch.Tensor | int:
    """Return a tensor as it is, and a number as its bits, which Triton will not round."""
    if isinstance(array, torch.Tensor):
        return array
    return struct.unpack("q", struct.pack("d", array))[0]


def emitted(
    name: str,
    program: Program,
    parameters: Sequence[str],
    prologue: Sequence[str],
    locate: Callable[[Step], tuple[Layout, str]],
    dtype: str = "float64",
) -> Kernel:
    """Return a kernel of CONSTANTS, `parameters`, the flags if the program has any, and `count`.

    The lines of `prologue` follow that which numbers each `cell`. `locate` gives the text of a
    move's address, or of a "number" `argument`. The flags are bytes that are only ever set. No
    name in the text may come from the user.
    """

    def read(layout: Layout, place: str) -> str:
        if layout == "number":
            return f"zeros + {place}.to(tl.int64).to(tl.float64, bitcast=True)"
        return f"zeros + tl.load({place})" if layout == "shared" else f"tl.load({place}, live, 1)"

    lines = [
        f"cell = tl.program_id(0).to(tl.int64) * {CELLS_IN_A_PROGRAM}",
        f"cell += tl.arange(0, {CELLS_IN_A_PROGRAM})",
        "live = cell < count",
        f"zeros = tl.zeros([{CELLS_IN_A_PROGRAM}], tl.{dtype})",
        *prologue,
    ]
    # An output may be the memory of an input, so all rows are read first.
    rest = ["tl.debug_barrier()"]
    for at, step in enumerate(program.steps):
        operands = [f"v{operand}" for operand in step.operands]
        if step.array == CONSTANTS:
            rest.append(f"v{at} = zeros + tl.load({CONSTANTS} + {step.place})")
        elif step.operation == "read":
            layout, place = locate(step)
            value = f"({read(layout, place)}).to(tl.{dtype})"
            (lines if layout == "rows" else rest).append(f"v{at} = {value}")
        elif step.array == FLAG:
            rest.append(f"tl.store({FLAG} + cell, 1, live & ({operands[0]} != 0))")
        elif step.operation == "write":
            rest.append(f"tl.store({locate(step)[1]}, {operands[0]}, live)")
        else:
            form = _FORMS.get(step.operation, f"libdevice.{step.operation}({', '.join(operands)})")
            rest.append(f"v{at} = {form.format(*operands)}")
    parameters = [CONSTANTS, *parameters, *[FLAG] * (FLAG in program.outputs), "count"]
    head = f"def {name}({', '.join(f'{each}: tl.tensor' for each in parameters)}):"
    source = "\n    ".join([head, *lines, *rest]) + "\n"
    # Triton compiles a function from its text, which it looks for here.
    file = f"<{name} {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names: dict[str, Any] = {"tl": tl, "libdevice": libdevice, "__name__": __name__}
    exec(compile(source, file, "exec"), names)
    return Kernel(names[name], may_fuse=program.may_fuse)

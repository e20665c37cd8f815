"""Write a program as a Triton kernel, with one cell in each thread."""

import functools
import linecache
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice

from petsctorch.codegen.program import CONSTANTS, FLAG, Layout, Program, Step
from petsctorch.codegen.triton.launch import Kernel

CELLS_IN_A_PROGRAM = 128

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
    "gt": "({0} > {1}).to(tl.float64)",
    "ge": "({0} >= {1}).to(tl.float64)",
    "eq": "({0} == {1}).to(tl.float64)",
    "where": "tl.where({0} == 0, {2}, {1})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}


@functools.cache
def over_cells(program: Program, layouts: tuple[Layout, ...]) -> Kernel:
    """Return the kernel of the constants, the inputs, the outputs and the count of cells.

    A "number" is passed as its bits. The last output is the flags: bytes that are only ever set.
    """
    source, name = _source(program, layouts), f"<{program!r} {layouts}>"
    # Triton compiles a function from its text, which it looks for here.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names: dict[str, Any] = {"tl": tl, "libdevice": libdevice, "__name__": __name__}
    exec(compile(source, name, "exec"), names)
    return Kernel(names["over_cells"])


def _source(program: Program, layouts: tuple[Layout, ...]) -> str:
    """No name in the text comes from the user."""
    lengths = program.inputs | program.outputs
    layout_of = dict(zip(program.inputs, layouts, strict=True)) | {CONSTANTS: "shared"}
    symbols = {CONSTANTS: CONSTANTS} | {name: f"array{n}" for n, name in enumerate(lengths)}

    def place_of(step: Step) -> str:
        return f"{symbols[step.array]} + cell * {lengths[step.array]} + {step.place}"

    def read(step: Step) -> str:
        if layout_of[step.array] == "number":
            return f"zeros + {symbols[step.array]}.to(tl.int64).to(tl.float64, bitcast=True)"
        if layout_of[step.array] == "shared":
            return f"zeros + tl.load({symbols[step.array]} + {step.place})"
        return f"tl.load({place_of(step)}, live, 1)"

    lines = [
        f"cell = tl.program_id(0).to(tl.int64) * {CELLS_IN_A_PROGRAM}",
        f"cell += tl.arange(0, {CELLS_IN_A_PROGRAM})",
        "live = cell < count",
        f"zeros = tl.zeros([{CELLS_IN_A_PROGRAM}], tl.float64)",
    ]
    # An output may be the memory of an input, so all rows are read first.
    rest = ["tl.debug_barrier()"]
    for at, step in enumerate(program.steps):
        operands = [f"v{operand}" for operand in step.operands]
        if step.operation == "read":
            (lines if layout_of[step.array] == "rows" else rest).append(f"v{at} = {read(step)}")
        elif step.array == FLAG:
            rest.append(f"tl.store({place_of(step)}, 1, live & ({operands[0]} != 0))")
        elif step.operation == "write":
            rest.append(f"tl.store({place_of(step)}, {operands[0]}, live)")
        else:
            form = _FORMS.get(step.operation, f"libdevice.{step.operation}({', '.join(operands)})")
            rest.append(f"v{at} = {form.format(*operands)}")
    arrays = sorted(lengths, key=lambda name: name == FLAG)
    parameters = [CONSTANTS, *(symbols[name] for name in arrays), "count"]
    head = f"def over_cells({', '.join(f'{name}: tl.tensor' for name in parameters)}):"
    return "\n    ".join([head, *lines, *rest]) + "\n"

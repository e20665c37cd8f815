"""The CPU kernel that runs a program on every cell of arrays that have a row for each."""

from collections.abc import Sequence

import torch

from petsctorch.codegen import cellwise
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.emitter import Array, Emitter
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind, Value, joined, minimum
from petsctorch.codegen.program import CONSTANTS, FLAG, Layout, Program

# Shorter rows move by shuffles of whole vectors, and longer ones entry by entry.
_LONGEST_SHUFFLED = 16


def runner(program: Program, layouts: tuple[Layout, ...]) -> cellwise.Runner:
    kernel, lanes = over_cells(program, layouts), Kind.native("float64").width
    work = 8 * sum((program.inputs | program.outputs).values()) + len(program.steps)

    def run(cells: int, arrays: Sequence[cellwise.Array], _: torch.Tensor | None) -> bool:
        given = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arrays]
        flagged: list[int] = []

        def run_share(first: int, last: int) -> None:
            flagged.append(kernel(first, last, cells, *given))

        run_split(run_share, -(-cells // lanes), cells * work)
        return any(flagged)

    return run


@traced
def over_cells(code: Code, program: Program, layouts: tuple[Layout, ...]) -> Value:
    """Take a range of vectors of cells, the count of cells, the constants, inputs and outputs.

    Returns whether any cell was flagged.
    """
    kind = Kind.native("float64")
    first, last, count = code.integers(3)
    arrays: dict[str, Array] = {CONSTANTS: code.pointer("float64")}
    rows: dict[str, Pointer] = {}
    for name, layout in zip(program.inputs, layouts, strict=True):
        if layout == "number":
            arrays[name] = code.scratch(1, "float64")
            arrays[name][0] = code.real()
        else:
            (arrays if layout == "shared" else rows)[name] = code.pointer("float64")
    rows |= {name: code.pointer("float64") for name in program.outputs if name != FLAG}
    emit = Emitter(code, program, kind, list(arrays))
    emit.prepare(arrays)

    lengths = program.inputs | program.outputs
    tiles = {name: code.tile(kind, lengths[name]) for name in lengths if name not in arrays}
    # The last cells are copied here if they do not fill a vector, with the very last repeated.
    padded = {name: code.scratch(lengths[name] * kind.width, "float64") for name in rows}
    inputs = [name for name in rows if name in program.inputs]
    outputs = [name for name in rows if name in program.outputs]
    is_flagged = code.variable(False)
    for vector in code.loop(first, last):
        cell = vector * kind.width
        left = count - cell
        is_short = left < kind.width
        own = {name: rows[name] + cell * lengths[name] for name in rows}
        with code.when(is_short, likely=False):
            for name in inputs:
                _copy_rows(code, own[name], padded[name], lengths[name], left, kind.width)
        places = {name: padded[name].where(is_short, own[name]) for name in rows}
        for name in inputs:
            _rows_to_lanes(code, places[name], tiles[name], lengths[name])
        emit(arrays | tiles)
        for name in outputs:
            _lanes_to_rows(code, tiles[name], places[name], lengths[name])
        with code.when(is_short, likely=False):
            for name in outputs:
                _copy_rows(code, padded[name], own[name], lengths[name], left, left)
        if FLAG in tiles:
            is_flagged.value |= tiles[FLAG][0].differs(0).any()
    return is_flagged.value


def _copy_rows(
    code: Code, source: Pointer, target: Pointer, length: int, given: Value, wanted: Value | int
) -> None:
    for row in code.loop(0, wanted):
        for entry in code.loop(0, length):
            target[row * length + entry] = source[minimum(row, given - 1) * length + entry]


def _rows_to_lanes(code: Code, rows: Pointer, tile: Tile, length: int) -> None:
    width = tile.kind.width
    if length > _LONGEST_SHUFFLED:
        for entry in code.loop(0, length):
            tile[entry] = joined([rows[entry + lane * length] for lane in range(width)])
        return
    whole = rows.load(0, Kind("float64", length * width))
    for first in range(length):
        tile[first] = whole.shuffled(range(first, length * width, length))


def _lanes_to_rows(code: Code, tile: Tile, rows: Pointer, length: int) -> None:
    width = tile.kind.width
    if length > _LONGEST_SHUFFLED:
        for lane in code.loop(0, width):
            for entry in code.loop(0, length):
                rows[lane * length + entry] = tile.pointer[entry * width + lane]
        return
    vectors = [tile[entry] for entry in range(length)]
    vectors += vectors[:1] * ((1 << (length - 1).bit_length()) - length)
    order = [entry * width + lane for lane in range(width) for entry in range(length)]
    rows.store(0, joined(vectors).shuffled(order))

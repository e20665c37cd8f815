"""Lay out the entries of a sparse pattern in one storage, and make dense blocks of them."""

import functools
import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from petsctorch.bridge.scalars import SCALAR
from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.graph import ZERO, Graph
from petsctorch.codegen.program import Program
from petsctorch.kernels.coefficients import FULL_KIND, SCALAR_KIND, over_grid, promoted
from petsctorch.kernels.pages import allocate

Offset = tuple[int, ...]
# The entries of a block that exist, by row and column, each with the grid's axes.
SparseBlock = dict[tuple[int, int], Tensor]
Coefficient = Tensor | SparseBlock
Pattern = Mapping[tuple[Offset, int, int], tuple[int, ...]]

_LINE = 64 // SCALAR.itemsize
# Beyond these, blocks are filled faster entry by entry than a kernel is compiled.
_LARGEST_SHUFFLED, _FEWEST_SHUFFLED = 16, 4096


def zeros_for(
    pattern: Pattern, dim: int, dof: int, device: torch.device
) -> dict[Offset, Coefficient]:
    """Return coefficients with just these entries, of these shapes, and the centre's diagonal.

    They are of the dense kinds if that stores no more, and otherwise all sparse.
    """
    blocks: dict[Offset, dict[tuple[int, int], tuple[int, ...]]] = {
        (0,) * dim: {(i, i): (1,) * dim for i in range(dof)}
    }
    for (offset, row, column), shape in pattern.items():
        blocks.setdefault(offset, {})[row, column] = tuple(shape)
    dense = [shape for block in blocks.values() if (shape := _dense_shape(block, dof))]
    if len(dense) == len(blocks):
        return dict(zip(blocks, _in_one_storage(dense, device), strict=True))
    planes = iter(_in_one_storage([s for block in blocks.values() for s in block.values()], device))
    return {offset: {entry: next(planes) for entry in block} for offset, block in blocks.items()}


def _dense_shape(block: Mapping[tuple[int, int], tuple[int, ...]], dof: int) -> tuple[int, ...]:
    shape, *others = set(block.values())
    if not others and len(block) == dof**2:
        return shape if dof == 1 else (*shape, dof, dof)
    return (*shape, dof) if not others and block.keys() == {(i, i) for i in range(dof)} else ()


def _in_one_storage(shapes: list[tuple[int, ...]], device: torch.device) -> list[Tensor]:
    counts = [math.prod(shape) for shape in shapes]
    # An odd number of cache lines apart, planes that are read together fall in different sets.
    lengths = ((-(-count // _LINE) | 1) * _LINE for count in counts)
    *starts, total = itertools.accumulate(lengths, initial=0)
    storage = allocate((total,), SCALAR, device).zero_()
    return [
        storage[start : start + count].view(shape)
        for start, count, shape in zip(starts, counts, shapes, strict=True)
    ]


def entries_of(coefficient: Coefficient, dim: int, dof: int) -> SparseBlock:
    """Return a view of each entry of any kind of coefficient. A scalar's are all one tensor."""
    if not isinstance(coefficient, Tensor):
        return coefficient
    if coefficient.ndim == dim:
        return {(i, i): coefficient for i in range(dof)}
    if coefficient.ndim == dim + 1:
        return {(i, i): entry for i, entry in enumerate(coefficient.unbind(-1))}
    places = itertools.product(range(dof), repeat=2)
    return {(row, column): coefficient[..., row, column] for row, column in places}


def kind_of(coefficient: Coefficient, dim: int) -> str:
    if isinstance(coefficient, Tensor):
        return ("scalar", "diagonal", "full block")[coefficient.ndim - dim]
    return f"{len(coefficient)} of a block's entries"


def diagonal_of(coefficient: Coefficient, dim: int) -> list[tuple[int | slice, Tensor]]:
    """Return views of the diagonal entries, each with the rows of a block that it is for."""
    if not isinstance(coefficient, Tensor):
        return [(row, entry) for (row, column), entry in coefficient.items() if row == column]
    kind = coefficient.ndim - dim
    if kind == FULL_KIND:
        return [(slice(None), coefficient.diagonal(dim1=-2, dim2=-1))]
    return [(slice(None), coefficient[..., None] if kind == SCALAR_KIND else coefficient)]


def sampled(
    coefficient: Coefficient, shape: tuple[int, ...], places: tuple[Tensor, ...], dof: int
) -> Tensor:
    """Return the full blocks at some `places` of a grid."""
    if isinstance(coefficient, Tensor):
        values = over_grid(coefficient, shape)[places]
    else:
        values = densified({at: c.expand(shape)[places] for at, c in coefficient.items()}, dof)
    return promoted(values, 1, FULL_KIND, dof)


def densified(coefficient: Coefficient, dof: int) -> Tensor:
    """Return a dense coefficient as it is, and a sparse one as new diagonals or full blocks."""
    if isinstance(coefficient, Tensor):
        return coefficient
    entries = list(coefficient.values())
    shape = tuple(map(max, zip(*(entry.shape for entry in entries), strict=True)))
    is_diagonal = all(row == column for row, column in coefficient)
    places = tuple(row if is_diagonal else row * dof + column for row, column in coefficient)
    size = dof if is_diagonal else dof**2
    dense = allocate((*shape, size), SCALAR, entries[0].device)
    if dof <= _LARGEST_SHUFFLED and math.prod(shape) >= _FEWEST_SHUFFLED and not dense.is_complex():
        views = {"entries": entries, "dense": dense.unbind(-1)}
        Boxwise(_spreading(places, size), views, SCALAR)()
    else:
        dense.zero_()
        for place, entry in zip(places, entries, strict=True):
            dense[..., place] = entry
    return dense if is_diagonal else dense.view(*shape, dof, dof)


@functools.cache
def _spreading(places: tuple[int, ...], size: int) -> Program:
    graph = Graph()
    nodes = {place: graph.input() for place in places}
    dense = [nodes.get(place, ZERO) for place in range(size)]
    return Program(graph, {"entries": list(nodes.values())}, {"dense": dense})

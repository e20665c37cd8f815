"""Put rows into groups in which no two are coupled."""

import numpy as np
import scipy.sparse

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.values import maximum, where


def groups_of(later: np.ndarray, earlier: np.ndarray, count: int, colours: bool) -> np.ndarray:
    """Return each row's level or colour, given the two rows of each coupling.

    A level is one more than the highest of the earlier rows that are coupled to it, and a colour is
    the least that none of them has.
    """
    graph = scipy.sparse.csr_array((np.ones(len(later), bool), (later, earlier)), (count, count))
    groups, barred_for = np.empty(count, np.int64), np.full(count + 1, -1, np.int64)
    arrays = graph.indptr, graph.indices, groups, barred_for
    _group_rows(graph.indices.dtype.name)(count, colours, *(a.ctypes.data for a in arrays))
    return groups


@traced
def _group_rows(code: Code, index: str) -> None:
    count, colours = code.integers(2)
    starts, earlier = code.pointer(index), code.pointer(index)
    groups, barred_for = code.pointer("int64"), code.pointer("int64")
    for row in code.loop(0, count):
        level, colour = code.variable(0), code.variable(0)
        for k in code.loop(starts[row], starts[row + 1]):
            taken = groups[earlier[k]]
            level.value, barred_for[taken] = maximum(level.value, taken + 1), row
        with code.repeat() as search:
            search.break_if(barred_for[colour.value].differs(row))
            colour.value += 1
        groups[row] = where(colours > 0, colour.value, level.value)

"""The diagonal blocks of a matrix in compressed sparse rows."""

from torch import Tensor

from petsctorch.kernels.block_diagonal._protocol import SPARSE_BLOCKS
from petsctorch.kernels.block_layout import Group, groups_of


class SparseBlocks:
    """Shares the memory of the rows. `values` is (stored, b, b), each by columns as in BAIJ."""

    def __init__(self, starts: Tensor, columns: Tensor, values: Tensor) -> None:
        self._starts, self._columns, self._values = starts, columns, values
        self._buffer = values.new_empty(0)

    def detect(self, largest: int) -> list[Group]:
        """Return the blocks of up to `largest` rows that the pattern suggests."""
        # Only here does a GPU need LLVM.
        from petsctorch.kernels.block_diagonal._cpu.pattern import detect_sizes

        b = self._values.shape[1]
        most = min(largest // b, len(self._starts))
        return groups_of(detect_sizes(self._starts.cpu(), self._columns.cpu(), most) * b)

    def read(self, group: Group, first: int, last: int) -> Tensor:
        """Be the Reader of these blocks, on the device of the rows."""
        entries = (last - first) * group.size**2
        if len(self._buffer) < entries:
            self._buffer = self._values.new_empty(entries)
        out = self._buffer[:entries].view(-1, group.size, group.size)
        starts = group.starts
        rows = first * group.size if starts is None else starts[first:last].to(out.device)
        kernels = SPARSE_BLOCKS.pick(out, group.size)
        kernels.read(self._starts, self._columns, self._values, rows, out)
        return out

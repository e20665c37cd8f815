"""The algebra of the blocks that an elimination works on, with one line in each lane."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Value, maximum
from petsctorch.kernels.lines._cpu.pack import PackView
from petsctorch.kernels.small.cpu_products import dot, entrywise, fill, flat

# A product of larger blocks is long enough to repay a call, and is compiled only once.
_LARGEST_IN_LINE = 3


class Block:
    """Workspace for an n × n matrix: `tile` holds it if `full`, and otherwise only its diagonal."""

    def __init__(self, code: Code, pack: PackView, full: bool = True) -> None:
        n = self.n = pack.n
        self._code, self.full, self.entries = code, full, n * n if full else n
        self.tile = self.diagonal = code.tile(pack.kind, n, n if full else 1)
        if full:
            self.diagonal = Tile(self.tile.pointer, pack.kind, n + 1)

    def clear(self) -> None:
        fill(self._code, flat(self.tile), 0, self.entries)

    def set_difference(self, a: "Block", b: "Block") -> None:
        blocks = (flat(block.tile) for block in (self, a, b))
        for i, (own, first, second) in entrywise(self._code, self.entries, *blocks):
            own[i] = first[i] - second[i]

    def set_product(self, a: "Block", b: "Block") -> None:
        """One of the two must be full, and neither may be this block."""
        code, n = self._code, self.n
        if not (a.full and b.full):
            for i in code.span(0, n):
                for j in code.span(0, n):
                    left, right = a.tile[(i, j) if a.full else i], b.tile[(i, j) if b.full else j]
                    self.tile[i, j] = left * right
        elif isinstance(n, int) and n <= _LARGEST_IN_LINE:
            for i in range(n):
                _multiply_row(code, a.tile.row(i), b.tile, self.tile.row(i), n)
        else:
            code.call(_multiply, a.tile, b.tile, self.tile, n)

    def norm(self) -> Value:
        """Return the largest sum of magnitudes in a row. A row with a NaN does not count."""
        code, kind = self._code, self.tile.kind
        norm = code.variable(0, kind)
        for i in code.span(0, self.n):
            row = code.variable(abs(self.tile[i]))
            for j in code.span(1, self.n) if self.full else ():
                row.value += abs(self.tile[i, j])
            norm.value = maximum(norm.value, row.value)
        return norm.value


def _multiply(code: Code, a: Tile, b: Tile, product: Tile, n: Index) -> None:
    for i in code.loop(0, n):
        _multiply_row(code, a.row(i), b, product.row(i), n)


def _multiply_row(code: Code, row: Tile, b: Tile, product: Tile, n: Index) -> None:
    entries = ((j, dot(code, row, b.transposed().row(j), n)) for j in code.span(0, n))
    # Where it can, the row is loaded only once, before any store.
    for j, entry in list(entries) if isinstance(n, int) else entries:
        product[j] = entry

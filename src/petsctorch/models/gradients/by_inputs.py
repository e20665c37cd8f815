"""A rate's derivative by its inputs, as PETSc's matrices that can only be applied transposed."""

from collections.abc import Callable, Iterator, Sequence

import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.tensor import export
from petsctorch.models.gradients.products import Product, Source
from petsctorch.models.pde.rows import Rows
from petsctorch.models.stepping.system import ENDINGS, by_cell


class Transposed:
    """The context of a Python Mat whose transpose is `apply(x, y)`; by default, of a zero one."""

    def __init__(self, apply: Callable[[PETSc.Vec, PETSc.Vec], None] | None = None) -> None:
        self._apply = apply

    def multTranspose(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._apply(x, y) if self._apply else y.zeroEntries()

    def multTransposeAdd(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec, out: PETSc.Vec) -> None:
        if self._apply:
            self._apply(x, product := y.duplicate())
            out.axpy(1.0, product) if out == y else out.waxpy(1.0, product, y)
            product.destroy()
        elif out != y:
            y.copy(out)

    def matrix(self, rows: PETSc.Vec, columns: PETSc.Vec) -> PETSc.Mat:
        sizes = rows.getSizes(), columns.getSizes()
        return PETSc.Mat().createPython(sizes, self, comm=rows.comm).setUp()


class ByInputs:
    """Applies some of `all` the products, whose results follow each other in one vector.

    Like those of `Rows`, its methods keep an error as the fault, and raise none.

    Attributes:
        forgives: Whether a slope by the state that is not finite does no harm at this state.
    """

    def __init__(
        self, rows: Rows, products: Sequence[Product], *, among: Sequence[Product]
    ) -> None:
        self._rows, self._products, self._all, self.forgives = rows, products, among, False
        self._sizes = [*(product.size for product in among), 1]  # No rank's Vec is empty.

    def new_vec(self, like: PETSc.Vec) -> PETSc.Vec:
        """Return zeros for a result. Collective."""
        vec = PETSc.Vec().create(like.comm)
        vec.setSizes((sum(self._sizes), None))
        vec.setType(like.getType())
        vec.zeroEntries()
        return vec

    def move_to(self, time: float, v: PETSc.Vec) -> None:
        self._time, self._factors = time, 1 / self._rows.units
        for product in self._products:
            product.move_to(time, by_cell(v, "r"), self._rows.units)

    def write(self, w: Tensor, sign: float, out: PETSc.Vec) -> None:
        """Write `sign` wᵀ ∂(f / units)/∂p."""
        *parts, spare = export(out, "w").split(self._sizes)
        spare.zero_()
        for product, part in zip(self._all, parts, strict=True):
            try:
                if product not in self._products:
                    part.zero_()
                elif not (product.write(w, sign * self._factors, part) or self.forgives):
                    raise FloatingPointError(
                        f"there is no gradient: at t = {self._time:g} the rate's slope by the "
                        "state is not finite in some cell, as that of sqrt(u) is at 0; smooth it, "
                        "as in sqrt(u + 1e-12)"
                    )
            except (Exception, *ENDINGS) as error:
                self._rows.fault = self._rows.fault or error
                part.zero_()

    def gradients(self, total: PETSc.Vec) -> Iterator[tuple[Source, Tensor]]:
        """Yield those of all the products. Collective."""
        parts = export(total, "r").clone(memory_format=torch.contiguous_format).split(self._sizes)
        for product, part in zip(self._all, parts, strict=False):
            yield from product.gradients(part)

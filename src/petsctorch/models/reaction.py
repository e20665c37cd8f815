"""A reaction's part of the residual and the Jacobian, on all of a rank's cells."""

import math
from typing import Any

import numpy as np
import torch

from petsctorch.kernels._cpu.compiler import Kernel, specialised
from petsctorch.kernels._cpu.lanes import on_stack, pointer, shifted
from petsctorch.kernels._cpu.threads import run_split
from petsctorch.models.pointwise import Inputs, Pointwise, as_columns
from petsctorch.models.tracing.program import Program, compiled_functions, trace


@specialised
def reaction_rates(source: str, n: int, columns: int) -> Kernel:
    rates, _ = compiled_functions(source)

    def kernel(start: int, stop: int, places: Any, t: float, factor: float, faults: Any) -> None:
        y, inputs = pointer(places[0], np.float64), pointer(places[1], np.float64)
        constants, out = pointer(places[2], np.float64), pointer(places[3], np.float64)
        f = on_stack(n, np.float64)
        finite = True
        for cell in range(start, stop):
            rates(shifted(y, cell * n), t, shifted(inputs, cell * columns), constants, f)
            for i in range(n):
                finite &= abs(f[i]) < math.inf
                out[cell * n + i] += factor * f[i]
        if not finite:
            faults[0] = True

    return kernel


@specialised
def reaction_blocks(source: str, n: int, columns: int) -> Kernel:
    _, linearise = compiled_functions(source)

    def kernel(start: int, stop: int, places: Any, t: float, step: int, faults: Any) -> None:
        y, inputs = pointer(places[0], np.float64), pointer(places[1], np.float64)
        constants, out = pointer(places[2], np.float64), pointer(places[3], np.float64)
        diagonal = pointer(places[4], np.float64)
        f, by_time = on_stack(n, np.float64), on_stack(n, np.float64)
        jacobian = on_stack(n * n, np.float64)
        finite = True
        for cell in range(start, stop):
            own = shifted(inputs, cell * columns)
            linearise(shifted(y, cell * n), t, own, constants, f, jacobian, by_time)
            block = shifted(out, cell * n * n)
            for entry in range(n * n):
                finite &= abs(jacobian[entry]) < math.inf
                block[entry] = -jacobian[entry]
            for i in range(n):
                block[i * n + i] += diagonal[cell * step + i]
        if not finite:
            faults[0] = True

    return kernel


class Reaction:
    """A pointwise function with the inputs of (cells, n) states, compiled where it can be.

    Tensors given to the methods are contiguous float64. Both methods return whether all that the
    function gave was finite.
    """

    def __init__(
        self, function: Pointwise, y: torch.Tensor, time: float, inputs: Inputs, *, compile: bool
    ) -> None:
        self._function = function
        self._inputs = {name: tensor.to(y.device) for name, tensor in inputs.items()}
        self._program = trace(function, y, time, inputs) if compile and y.is_cpu else None
        if self._program:
            self._columns = as_columns(inputs, len(y))
            self._inputs = {}
        else:
            function.require_independent_cells(y, self._inputs, time, time)

    def add_rates(self, y: torch.Tensor, time: float, factor: float, out: torch.Tensor) -> bool:
        """Add `factor` times the rates to `out`, (cells, n)."""
        if self._program:
            return self._run(self._program, reaction_rates, y, time, factor, out)
        with torch.no_grad():
            rates = self._function.rates(y, y.new_full((), time).expand(len(y)), self._inputs)
        out.add_(rates, alpha=factor)
        return bool(rates.isfinite().all())

    def write_blocks(
        self, y: torch.Tensor, time: float, diagonal: torch.Tensor, out: torch.Tensor
    ) -> bool:
        """Write `diagonal`, (cells or 1, n), less the Jacobian into `out`, (cells, n, n)."""
        if self._program:
            step = diagonal.shape[1] * (len(diagonal) > 1)
            return self._run(self._program, reaction_blocks, y, time, step, out, diagonal)
        with torch.no_grad():
            t = y.new_full((len(y),), time)
            # A copy, or torch's frames in a traceback would keep the Vec behind `y`.
            torch.neg(self._function.linearised(y.clone(), t, self._inputs)[1], out=out)
        out.diagonal(dim1=1, dim2=2).add_(diagonal)
        return bool(out.isfinite().all())

    def _run(
        self, program: Program, build: Any, y: torch.Tensor, time: float, option: Any, *more: Any
    ) -> bool:
        kernel = build(program.source, y.shape[1], self._columns.shape[1])
        places = [y.data_ptr(), self._columns.data_ptr(), program.constants.ctypes.data]
        places += [tensor.data_ptr() for tensor in more]
        faults = np.zeros(1, dtype=bool)
        run_split(kernel, len(y), 2 * more[0].nbytes, tuple(places), time, option, faults)
        return not faults[0]

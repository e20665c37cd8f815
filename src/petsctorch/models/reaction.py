"""A reaction's part of the residual and the Jacobian, on all of a rank's cells."""

import math
from typing import Any

import numpy as np
import torch

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.codegen.cpu.lanes import on_stack, pointer, shifted
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.models.pointwise import Inputs, Pointwise, as_columns
from petsctorch.models.stepping.forcing import is_rough
from petsctorch.models.tracing.program import Program, compiled_functions

# Samples of the forcing are judged in pieces that stay in the cache.
_SAMPLED_ENTRIES = 1 << 17


@specialised
def reaction_rates(source: str, n: int, columns: int) -> Kernel:
    rates, _, _ = compiled_functions(source)

    def kernel(start: int, stop: int, places: Any, t: float, factor: float, faults: Any) -> None:
        v, inputs = pointer(places[0], np.float64), pointer(places[1], np.float64)
        constants, units = pointer(places[2], np.float64), pointer(places[3], np.float64)
        out = pointer(places[4], np.float64)
        y, f = on_stack(n, np.float64), on_stack(n, np.float64)
        unit, weight = on_stack(n, np.float64), on_stack(n, np.float64)
        for i in range(n):
            unit[i], weight[i] = units[i], factor / units[i]
        finite = True
        for cell in range(start, stop):
            for i in range(n):
                y[i] = v[cell * n + i] * unit[i]
            rates(y, t, shifted(inputs, cell * columns), constants, f)
            for i in range(n):
                finite &= abs(f[i]) < math.inf
                out[cell * n + i] += weight[i] * f[i]
        if not finite:
            faults[0] = True

    return kernel


@specialised
def reaction_blocks(source: str, n: int, columns: int) -> Kernel:
    _, linearise, _ = compiled_functions(source)

    def kernel(start: int, stop: int, places: Any, t: float, step: int, faults: Any) -> None:
        v, inputs = pointer(places[0], np.float64), pointer(places[1], np.float64)
        constants, units = pointer(places[2], np.float64), pointer(places[3], np.float64)
        out, diagonal = pointer(places[4], np.float64), pointer(places[5], np.float64)
        y, f, by_time = on_stack(n, np.float64), on_stack(n, np.float64), on_stack(n, np.float64)
        jacobian, weight = on_stack(n * n, np.float64), on_stack(n * n, np.float64)
        for entry in range(n * n):
            weight[entry] = -units[entry % n] / units[entry // n]
        finite = True
        for cell in range(start, stop):
            for i in range(n):
                y[i] = v[cell * n + i] * units[i]
            linearise(y, t, shifted(inputs, cell * columns), constants, f, jacobian, by_time)
            block = shifted(out, cell * n * n)
            for entry in range(n * n):
                finite &= abs(jacobian[entry]) < math.inf
                block[entry] = weight[entry] * jacobian[entry]
            for i in range(n):
                block[i * n + i] += diagonal[cell * step + i]
        if not finite:
            faults[0] = True

    return kernel


@specialised
def reaction_signals(source: str) -> Kernel:
    _, _, signals = compiled_functions(source)

    def kernel(y: Any, times: Any, inputs: Any, constants: Any, out: Any) -> None:
        for sample in range(len(times)):
            for cell in range(len(y)):
                signals(y[cell], times[sample], inputs[cell], constants, out[sample, cell])

    return kernel


class Reaction:
    """A pointwise function with the inputs of (cells, n) states, compiled if it has a `program`.

    Tensors given to the methods are contiguous float64. A state `v` is in multiples of the (n,)
    `units`, and so are its rates. `add_rates` and `write_blocks` return whether all that the
    function gave was finite.
    """

    def __init__(
        self, function: Pointwise, program: Program | None, y: torch.Tensor, inputs: Inputs
    ) -> None:
        self._function, self._program = function, program
        if program:
            self.columns = as_columns(inputs, len(y))
        else:
            self._inputs = {name: tensor.to(y.device) for name, tensor in inputs.items()}

    @property
    def can_mask_events(self) -> bool:
        return self._program is None and self._function.takes("t")

    def add_rates(
        self, v: torch.Tensor, units: torch.Tensor, time: float, factor: float, out: torch.Tensor
    ) -> bool:
        """Add `factor` times the rates to `out`, (cells, n)."""
        if self._program:
            return self._run(self._program, reaction_rates, v, time, factor, units, out)
        with torch.no_grad():
            t = v.new_full((), time).expand(len(v))
            rates = self._function.rates(v * units, t, self._inputs)
        out.addcdiv_(rates, units, value=factor)
        return bool(rates.isfinite().all())

    def write_blocks(
        self,
        v: torch.Tensor,
        units: torch.Tensor,
        time: float,
        diagonal: torch.Tensor,
        out: torch.Tensor,
    ) -> bool:
        """Write `diagonal`, (cells or 1, n), less the Jacobian into `out`, (cells, n, n)."""
        if self._program:
            step = diagonal.shape[1] * (len(diagonal) > 1)
            return self._run(self._program, reaction_blocks, v, time, step, units, out, diagonal)
        with torch.no_grad():
            t = v.new_full((len(v),), time)
            jacobian = self._function.linearised(v * units, t, self._inputs)[1]
            torch.mul(jacobian, -units / units[:, None], out=out)
        out.diagonal(dim1=1, dim2=2).add_(diagonal)
        return bool(out.isfinite().all())

    def linearised(
        self, v: torch.Tensor, units: torch.Tensor, time: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rates and the magnitude of the Jacobian's diagonal, both (cells, n)."""
        rates, blocks = torch.zeros_like(v), v.new_empty((*v.shape, v.shape[1]))
        self.add_rates(v, units, time, 1.0, rates)
        self.write_blocks(v, units, time, torch.zeros_like(v[:1]), blocks)
        return rates, blocks.diagonal(dim1=1, dim2=2).abs()

    def has_events(
        self,
        v: torch.Tensor,
        units: torch.Tensor,
        times: torch.Tensor,
        last_v: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Say for each cell whether its forcing is rough at these evenly spaced times.

        The result has one entry if that holds for all. An eager function shows only its rates, in
        which the state may mask an event; with `last_v`, the state moves there in a straight line.
        """
        program, times = self._program, times.to(v.device)
        if not (program.signal_count if program else self._function.takes("t")):
            return torch.zeros(1, dtype=torch.bool)
        count = 1 if program and not program.signals_differ_by_cell else len(v)
        width = program.signal_count if program else v.shape[1]
        most = max(_SAMPLED_ENTRIES // (len(times) * width), 1)
        pieces = (slice(first, min(first + most, count)) for first in range(0, count, most))
        last = v if last_v is None else last_v
        samples = (self._sampled(v[at] * units, last[at] * units, times, at) for at in pieces)
        return torch.cat([is_rough(each, times) for each in samples])

    def _sampled(
        self, y: torch.Tensor, last_y: torch.Tensor, times: torch.Tensor, cells: slice
    ) -> torch.Tensor:
        program = self._program
        if program is None:
            own = {name: tensor[cells] for name, tensor in self._inputs.items()}
            return self._function.sampled(y, last_y, times[:, None].expand(-1, len(y)), own)
        out = np.empty((len(times), len(y), program.signal_count))
        arrays = y.numpy(), times.numpy(), self.columns[cells].numpy()
        reaction_signals(program.source)(*arrays, program.constants, out)
        return torch.from_numpy(out)

    def _run(
        self, program: Program, build: Any, v: torch.Tensor, time: float, option: Any, *more: Any
    ) -> bool:
        kernel = build(program.source, v.shape[1], self.columns.shape[1])
        places = [v.data_ptr(), self.columns.data_ptr(), program.constants.ctypes.data]
        places += [tensor.data_ptr() for tensor in more]
        faults = np.zeros(1, dtype=bool)
        run_split(kernel, len(v), 2 * more[1].nbytes, tuple(places), time, option, faults)
        return not faults[0]

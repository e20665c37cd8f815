"""A reaction's part of the residual and the Jacobian, on all of a rank's cells."""

import torch

from petsctorch.codegen.backends import backend_for
from petsctorch.codegen.cellwise import Array, Cellwise
from petsctorch.codegen.tracing.weights import Weights, weights_of
from petsctorch.models.cell_inputs import Inputs, as_columns
from petsctorch.models.mechanism import Mechanism
from petsctorch.models.pointwise import Pointwise
from petsctorch.models.stepping.forcing import is_rough

# Samples of the forcing are judged in pieces that stay in the cache.
_SAMPLED_ENTRIES = 1 << 17


class Reaction:
    """A pointwise function with the inputs of (cells, n) states, compiled if it has a `mechanism`.

    Tensors given to the methods are contiguous float64. A state `v` is in multiples of the (n,)
    `units`, and so are its rates. `add_rates` and `write_blocks` return False if they saw the
    function give something that is not finite. A Triton kernel is not waited for, and sets its
    cell in `flags` instead.
    """

    def __init__(
        self, function: Pointwise, mechanism: Mechanism | None, y: torch.Tensor, inputs: Inputs
    ) -> None:
        self.function, self.mechanism = function, mechanism
        self.inputs = {name: tensor.to(y.device) for name, tensor in inputs.items()}
        self.flags: torch.Tensor | None = None
        if mechanism:
            self.columns = as_columns(self.inputs, y)
            if backend_for(y) == "triton":
                self.flags = y.new_zeros(len(y), dtype=torch.uint8)

    @property
    def can_mask_events(self) -> bool:
        return self.mechanism is None and self.function.takes("t")

    def weights(self, y: torch.Tensor, time: float) -> Weights:
        """Return what the function closes over that requires a gradient."""
        if self.mechanism:
            return self.mechanism.weights
        own = {name: tensor[[0, 0]] for name, tensor in self.inputs.items()}
        cells = y[[0, 0]], y.new_full((2,), time), own
        return Weights(weights_of(lambda: self.function.rates(*cells)))

    def add_rates(
        self, v: torch.Tensor, units: torch.Tensor, time: float, factor: float, out: torch.Tensor
    ) -> bool:
        """Add `factor` times the rates to `out`, (cells, n)."""
        if self.mechanism:
            return self._run(self.mechanism.adding, v, units, time, out, factor=factor)
        with torch.no_grad():
            t = v.new_full((), time).expand(len(v))
            rates = self.function.rates(v * units, t, self.inputs)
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
        if self.mechanism:
            own = diagonal.squeeze(0)
            return self._run(self.mechanism.blocks, v, units, time, out, diagonal=own)
        with torch.no_grad():
            t = v.new_full((len(v),), time)
            jacobian = self.function.linearised(v * units, t, self.inputs)[1]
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
        mechanism, times = self.mechanism, times.to(v.device)
        if not (mechanism.signal_count if mechanism else self.function.takes("t")):
            return torch.zeros(1, dtype=torch.bool)
        count = 1 if mechanism and not mechanism.signals_differ_by_cell else len(v)
        width = max(mechanism.signal_count if mechanism else 0, v.shape[1])
        most = max(_SAMPLED_ENTRIES // (len(times) * width), 1)
        pieces = (slice(first, min(first + most, count)) for first in range(0, count, most))
        last = v if last_v is None else last_v
        samples = (self._sampled(v[at] * units, last[at] * units, times, at) for at in pieces)
        return torch.cat([is_rough(each, times) for each in samples])

    def _sampled(
        self, y: torch.Tensor, last_y: torch.Tensor, times: torch.Tensor, cells: slice
    ) -> torch.Tensor:
        each_time = times[:, None].expand(-1, len(y))
        if self.mechanism:
            out = y.new_empty((*each_time.shape, self.mechanism.signal_count))
            arrays = {"y": y, "inputs": self.columns[cells]}
            arrays = {name: rows.repeat(len(times), 1) for name, rows in arrays.items()}
            arrays |= {"t": each_time.contiguous(), "out": out}
            self.mechanism.signals(each_time.numel(), arrays)
            return out
        own = {name: tensor[cells] for name, tensor in self.inputs.items()}
        return self.function.sampled(y, last_y, each_time, own)

    def _run(
        self,
        kernel: Cellwise,
        v: torch.Tensor,
        units: torch.Tensor,
        time: float,
        out: torch.Tensor,
        **more: Array,
    ) -> bool:
        arrays = {"v": v, "units": units, "inputs": self.columns, "before": out, "out": out}
        return not kernel(len(v), {**arrays, "t": time, **more}, self.flags)

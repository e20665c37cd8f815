"""What a check works with: a device, a dtype, a block size, and ways to compare."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import torch

_HOST_READS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__")


@dataclass
class Trial:
    """Inputs and expected values are float64 on the host; `put` hands one to the kernels."""

    device: str
    dtype: torch.dtype
    n: int
    # The number of blocks: a prime, so that every tail is ragged.
    count: int
    compares: bool = True
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    class Unavailable(Exception):
        """This machine cannot run the check."""

    def random(self, *shape):
        values = torch.randn(shape, dtype=torch.float64, generator=self.generator)
        return values.to(self.dtype).double()

    def dominant(self, *batch, n=None):
        n = n or self.n
        return (self.random(*batch, n, n) / (3 * n) + 2 * torch.eye(n)).to(self.dtype).double()

    def shuffled(self, *batch, n=None):
        """Return well-conditioned blocks that each need their own pivots."""
        blocks = self.dominant(*batch, n=n)
        order = self.random(*blocks.shape[:-1]).argsort(-1)
        return blocks.gather(-2, order[..., None].expand_as(blocks))

    def definite(self, *batch):
        blocks = self.dominant(*batch)
        return (blocks + blocks.mT).to(self.dtype).double()

    def put(self, values):
        dtype = self.dtype if values.is_floating_point() else values.dtype
        return values.to(self.device, dtype, copy=True)

    def close(self, found, expected, stored="full"):
        """Compare normwise. In float64, one float32 constant in a kernel would fail this."""
        if not self.compares:
            return
        roundoff = {"single": 2**-23, "half": 2**-15}.get(stored, torch.finfo(self.dtype).eps)
        assert found.shape == expected.shape, (found.shape, expected.shape)
        error = float((found.cpu().double() - expected).abs().max() / expected.abs().max())
        assert error < 8 * (self.n + 2) * roundoff, f"the relative error is {error:.2e}"

    def holds(self, condition):
        assert not self.compares or condition

    @contextlib.contextmanager
    def without_waiting(self):
        """Fail if the host reads a value, for which it would have to wait for the device."""
        with contextlib.ExitStack() as stack:
            if self.device == "cuda" and torch.cuda.is_available():
                torch.cuda.set_sync_debug_mode("error")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
            elif self.compares:
                for name in _HOST_READS:
                    refusal = AssertionError(f"an apply calls Tensor.{name}")
                    stack.enter_context(mock.patch.object(torch.Tensor, name, side_effect=refusal))
            yield

    def applies(self, apply, expected, x, *, transpose=False, stored="full", in_place=True):
        """Check an operator's `multiply` or `solve`, with guard rows round the result."""
        guarded = self.put(torch.full((len(x) + 2, *x.shape[1:]), 7.0))
        out = guarded[1:-1]
        given = out.copy_(self.put(x)) if in_place else self.put(x)
        with self.without_waiting():
            apply(given, transpose=transpose, out=out)
        self.close(out, expected, stored)
        self.holds(bool((guarded[0] == 7).all() & (guarded[-1] == 7).all()))

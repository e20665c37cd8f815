"""What each back end of this family provides."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import Tensor

from petsctorch.kernels.coefficients import Term
from petsctorch.kernels.dispatch import Implementations

Plan = TypeVar("Plan")


class StencilKernels(Protocol[Plan]):
    """The two steps of `StencilProduct`. Only a back end knows its own kind of plan."""

    def prepare(self, terms: Sequence[Term], sources: Sequence[tuple[int, ...]]) -> Plan: ...

    def multiply(self, plan: Plan, sources: Sequence[Tensor], out: Tensor) -> None: ...


# The CPU's code grows with the block size.
STENCIL: Implementations[StencilKernels[Any]] = Implementations(
    f"{__package__}._{{}}", cpu=1024, triton=32
)

if TYPE_CHECKING:
    from petsctorch.kernels.stencil import _cpu, _cpu_entries, _torch, _triton

    _IN_TORCH: StencilKernels[Sequence[Term]] = _torch
    _ON_CPU: StencilKernels[_cpu.Plan | _cpu_entries.Plan] = _cpu
    _IN_TRITON: StencilKernels[_triton.Plan] = _triton

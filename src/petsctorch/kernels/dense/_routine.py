"""Make a family's kernel behave as one of torch's operators."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from petsctorch.codegen.backends import forced_backend
from petsctorch.kernels.checks import require_square
from petsctorch.kernels.dense._protocol import Bindable, failures_for
from petsctorch.kernels.dispatch import Implementations
from petsctorch.kernels.errors import raise_for_failed
from petsctorch.kernels.interception import (
    are_ordinary,
    describe,
    is_intercepted,
    need_gradients,
    needs_plain_derivatives,
)
from petsctorch.kernels.pages import on_huge_pages
from petsctorch.kernels.results import (
    Result,
    applied_result,
    coincide,
    dense,
    factor_results,
    may_overlap,
    require_fit,
)

# While this is set, calls are handed to it and nothing is computed.
rehearsal: ContextVar[Callable[..., Any] | None] = ContextVar("rehearsal", default=None)


_REMEMBERED_PLANS = 256


class _Plan(NamedTuple):
    """A call that was checked and worked out, for the next one on tensors of the same kind."""

    results: tuple[Result, ...]
    # Takes the tensors and new results. None if there is nothing to compute.
    kernel: Callable[..., None] | None
    ordinary: bool


class Routine:
    """A subclass describes one operator; its instance registers it, and is called to run it.

    The operator's arguments are `tensors`, then `flags`, then `check` if there is a `fault`. Its
    kernel, `name` in the modules of `family`, takes the tensors, the results and the flags.
    """

    name: ClassVar[str]
    family: ClassVar[Implementations[Any]]
    tensors: ClassVar[tuple[str, ...]]
    flags: ClassVar[tuple[str, ...]] = ()
    returns: ClassVar[int] = 1
    # What a non-zero `info`, the last result, says of a block.
    fault: ClassVar[str | None] = None
    # Whether the kernel can write its first result over its last tensor.
    in_place: ClassVar[bool] = True
    # Returns the first result by torch's own differentiable operators, given tensors and flags.
    plain: Callable[..., Tensor]
    # Takes (needed, gradient, *tensors, *results, *flags); returns a gradient for each tensor.
    gradients: Callable[..., tuple[Tensor | None, ...]]

    def __init__(self) -> None:
        flags = (*self.flags, "check") if self.fault else self.flags
        parameters = [f"Tensor {name}" for name in self.tensors] + [f"bool {f}" for f in flags]
        outputs = ", ".join(["Tensor"] * self.returns)
        self._plans: dict[Any, _Plan] = {}
        qualified = f"petsctorch::{self.name}"
        torch.library.define(qualified, f"({', '.join(parameters)}) -> ({outputs})")
        torch.library.impl(qualified, "default", self._implementation)
        torch.library.register_fake(qualified, self._fake)
        torch.library.register_autograd(qualified, self._backward, setup_context=self._remember)
        torch.library.register_vmap(qualified, self._vmap)
        self.operator = getattr(torch.ops.petsctorch, self.name).default

    def __call__(
        self, tensors: tuple[Tensor, ...], flags: tuple[bool, ...], out: Sequence[Any] = ()
    ) -> Sequence[Tensor]:
        """Return all results. `out` may give the first few of them."""
        eager = not torch.compiler.is_compiling()
        if eager and not (rehearsal.get() or is_intercepted(tensors) or need_gradients(tensors)):
            plan = self._plan(tensors, flags)
            if plan.ordinary and (not out or (are_ordinary(out) and not is_intercepted(out))):
                return self._compute(plan, tensors, flags, out)
        self.require_valid(*tensors)
        if eager and (rehearse := rehearsal.get()):
            return rehearse(self, tensors, out)
        if out and need_gradients((*tensors, *out)):
            raise RuntimeError(f"{self.name}: out= does not support automatic differentiation")
        for target, result in zip(out, self.results(*tensors), strict=False):
            require_fit(self.name, target, result, tensors[0])
        if eager and needs_plain_derivatives():
            values = self._tuple(self.operator(*[t.detach() for t in tensors], *flags))
            values = (self.plain(*tensors, *flags[: len(self.flags)]), *values[1:])
        else:
            values = self._tuple(self.operator(*tensors, *flags))
        return (*[out[i].copy_(values[i]) for i in range(len(out))], *values[len(out) :])

    def transposing(
        self,
        tensors: tuple[Tensor, ...],
        flags: tuple[bool, ...],
        out: Sequence[Any],
        transposed: bool,
    ) -> Sequence[Tensor]:
        """Call, with the last tensor and the first result transposed if asked."""
        if not transposed:
            return self(tensors, flags, out)
        tensors = (*tensors[:-1], tensors[-1].mT)
        # A rehearsal must not resize an empty `out`.
        if not out or (is_rehearsal() and isinstance(out[0], Tensor) and not out[0].numel()):
            values = self(tensors, flags)
            return (values[0].mT, *values[1:])
        (*batch, rows, columns), _, dtype = self.results(*tensors)[0]
        require_fit(self.name, out[0], dense((*batch, columns, rows), dtype), tensors[0])
        return (out[0], *self(tensors, flags, (out[0].mT, *out[1:]))[1:])

    def require_valid(self, *tensors: Any, **_: Any) -> None:
        """Check the operator's tensors. A function that transposes them must check first."""
        require_square(self.name, *tensors)

    def results(self, *tensors: Any, **_: Any) -> tuple[Result, ...]:
        return factor_results(*tensors) if self.fault else applied_result(tensors[0], tensors[-1])

    def size(self, *tensors: Any, **_: Any) -> int:
        """Return the block size by which the dispatch table picks."""
        # Torch's blocked routines catch up as the right-hand sides grow in number.
        return max(tensors[0].shape[-1], tensors[-1].shape[-1] // 2)

    def kernel(self, like: Tensor, size: int) -> Callable[..., None]:
        return getattr(self.family.pick(like, size), self.name)

    def can_write(self, place: int, out: Tensor, tensors: Sequence[Tensor]) -> bool:
        """Return whether the kernel may write result number `place` straight into `out`."""
        if self.in_place and not place and coincide(out, tensors[-1]):
            tensors = tensors[:-1]
        return not any(may_overlap(out, tensor) for tensor in tensors)

    def _plan(self, tensors: Sequence[Tensor], flags: tuple[bool, ...]) -> _Plan:
        described = describe(tensors)
        key = (described, flags, forced_backend())
        if plan := self._plans.get(key):
            return plan
        self.require_valid(*tensors)
        results, kernel = self.results(*tensors), None
        with torch.no_grad():
            ordinary = are_ordinary(tensors)
        if ordinary and tensors[0].numel() and 0 not in results[0].shape:
            kernel = self.kernel(tensors[0], self.size(*tensors))
            flags = flags[: len(self.flags)]
            if isinstance(kernel, Bindable):
                stand_in = torch.empty(0, device="meta")
                kernel = kernel.bind((*tensors, *[r.empty(stand_in) for r in results]), flags)
            else:
                kernel = partial(_call_with_flags, kernel, flags)
        if len(self._plans) >= _REMEMBERED_PLANS:
            self._plans.clear()
        plan = _Plan(results, kernel, ordinary)
        if described:
            self._plans[key] = plan
        return plan

    def _compute(
        self, plan: _Plan, tensors: Sequence[Tensor], flags: Sequence[bool], out: Sequence[Tensor]
    ) -> list[Tensor]:
        like = tensors[0]
        if out or not plan.kernel:
            values = self._compute_into(plan.results, tensors, flags[: len(self.flags)], out)
        else:
            values = [on_huge_pages(result.empty(like)) for result in plan.results]
            plan.kernel(*tensors, *values)
        if self.fault and flags[-1] and failures_for(like).any_failed(values[-1]):
            raise_for_failed(values[-1], self.fault)
        return values

    def _compute_into(
        self,
        results: Sequence[Result],
        tensors: Sequence[Tensor],
        flags: Sequence[bool],
        out: Sequence[Tensor],
    ) -> list[Tensor]:
        like, values = tensors[0], []
        for place, result in enumerate(results):
            if place < len(out):
                require_fit(self.name, out[place], result, like)
                if self.can_write(place, out[place], tensors):
                    values.append(out[place])
                    continue
            values.append(on_huge_pages(result.empty(like)))
        if values[0].numel() and like.numel():
            self.kernel(like, self.size(*tensors))(*tensors, *values, *flags)
        else:
            for value in values:
                value.zero_()
        for place, target in enumerate(out):
            values[place] = target if target is values[place] else target.copy_(values[place])
            torch.autograd.graph.increment_version(target)
        return values

    def _tuple(self, values: Any) -> tuple[Tensor, ...]:
        return (values,) if self.returns == 1 else tuple(values)

    def _untuple(self, values: Sequence[Any]) -> Any:
        return values[0] if self.returns == 1 else tuple(values)

    def _implementation(self, *arguments: Any) -> Any:
        tensors, flags = arguments[: len(self.tensors)], arguments[len(self.tensors) :]
        return self._untuple(self._compute(self._plan(tensors, flags), tensors, flags, ()))

    def _fake(self, *arguments: Any) -> Any:
        tensors = arguments[: len(self.tensors)]
        return self._untuple([result.empty(tensors[0]) for result in self.results(*tensors)])

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[: len(self.tensors)], *self._tuple(output))
        ctx.flags = inputs[len(self.tensors) :]

    def _backward(self, ctx: Any, gradient: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
        flags = ctx.flags[: len(self.flags)]
        gradients = self.gradients(ctx.needs_input_grad, gradient, *ctx.saved_tensors, *flags)
        return (*gradients, *[None] * len(ctx.flags))

    def _vmap(self, info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
        count = len(self.tensors)
        stacks = [
            tensor.expand(info.batch_size, *tensor.shape) if d is None else tensor.movedim(d, 0)
            for tensor, d in zip(arguments[:count], in_dims, strict=False)
        ]
        # Pivots are vectors, and all else is matrices.
        ranks = [stack.dim() + (stack.dtype == torch.int32) for stack in stacks]
        aligned = [
            stack[(slice(None), *[None] * (max(ranks) - rank))]
            for stack, rank in zip(stacks, ranks, strict=True)
        ]
        return self.operator(*aligned, *arguments[count:]), self._untuple([0] * self.returns)


def is_rehearsal() -> bool:
    return not torch.compiler.is_compiling() and rehearsal.get() is not None


def _call_with_flags(kernel: Callable[..., None], flags: Sequence[bool], *tensors: Tensor) -> None:
    kernel(*tensors, *flags)

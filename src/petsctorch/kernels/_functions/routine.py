"""Make a family's kernel behave as one of torch's operators."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from petsctorch.kernels._dispatch import pick
from petsctorch.kernels._errors import raise_for_failed
from petsctorch.kernels._functions.checks import require_square
from petsctorch.kernels._functions.results import (
    Result,
    allocate,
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


def _key_bits(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr()
    return bits


# Tensors with these keys are not simply the numbers at their address.
_SPECIAL_KEYS = _key_bits(
    "Python", "Conjugate", "Negative", "ZeroTensor", "Batched", "Functionalize"
)


class Routine:
    """A subclass describes one operator; its instance registers it, and is called to run it.

    The operator's arguments are `tensors`, then `flags`, then `check` if there is a `fault`. Its
    kernel, `name` in the modules of `family`, takes the tensors, the results and the flags.
    """

    name: ClassVar[str]
    family: ClassVar[str]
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
        self._plans: dict[Any, tuple[tuple[Result, ...], int]] = {}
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
        if not torch.compiler.is_compiling():
            if rehearse := rehearsal.get():
                return rehearse(self, tensors, out)
            # The dispatcher would cost more than a small batch does.
            if _are_ordinary((*tensors, *out)):
                return self._compute(tensors, flags, out)
        if out and torch.is_grad_enabled() and any(_requires_grad(t) for t in (*tensors, *out)):
            raise RuntimeError(f"{self.name}: out= does not support automatic differentiation")
        for target, result in zip(out, self.results(*tensors), strict=False):
            require_fit(self.name, target, result, tensors[0])
        if not torch.compiler.is_compiling() and _needs_plain_derivatives():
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
        """Check the operator's tensors. Its public function does so in the caller's terms."""
        require_square(self.name, *tensors)

    def results(self, *tensors: Any, **_: Any) -> tuple[Result, ...]:
        return factor_results(*tensors) if self.fault else applied_result(tensors[0], tensors[-1])

    def size(self, *tensors: Any, **_: Any) -> int:
        """Return the block size by which the dispatch table picks."""
        # Torch's blocked routines catch up as the right-hand sides grow in number.
        return max(tensors[0].shape[-1], tensors[-1].shape[-1] // 2)

    def kernel(self, like: Tensor, size: int) -> Any:
        return getattr(pick(self.family, like, size), self.name)

    def can_write(self, place: int, out: Tensor, tensors: Sequence[Tensor]) -> bool:
        """Return whether the kernel may write result number `place` straight into `out`."""
        if self.in_place and not place and coincide(out, tensors[-1]):
            tensors = tensors[:-1]
        return not any(may_overlap(out, tensor) for tensor in tensors)

    def _plan(self, tensors: Sequence[Tensor]) -> tuple[tuple[Result, ...], int]:
        key = (tensors[0].shape, tensors[-1].shape, tensors[0].dtype)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _REMEMBERED_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self.results(*tensors), self.size(*tensors)
        return plan

    def _compute(
        self, tensors: Sequence[Tensor], flags: Sequence[bool], out: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        like, values = tensors[0], []
        results, size = self._plan(tensors)
        for place, result in enumerate(results):
            if place < len(out):
                require_fit(self.name, out[place], result, like)
                if self.can_write(place, out[place], tensors):
                    values.append(out[place])
                    continue
            values.append(allocate(result, like))
        if values[0].numel() and like.numel():
            self.kernel(like, size)(*tensors, *values, *flags[: len(self.flags)])
        else:
            for value in values:
                value.zero_()
        for place, target in enumerate(out):
            values[place] = target if target is values[place] else target.copy_(values[place])
            torch.autograd.graph.increment_version(target)
        if self.fault and flags[-1] and _any(values[-1]):
            raise_for_failed(values[-1], self.fault)
        return values

    def _tuple(self, values: Any) -> tuple[Tensor, ...]:
        return (values,) if self.returns == 1 else tuple(values)

    def _untuple(self, values: Sequence[Any]) -> Any:
        return values[0] if self.returns == 1 else tuple(values)

    def _implementation(self, *arguments: Any) -> Any:
        count = len(self.tensors)
        self.require_valid(*arguments[:count])
        return self._untuple(self._compute(arguments[:count], arguments[count:]))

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


def _any(info: Tensor) -> bool:
    # NumPy answers several times sooner, on small batches and on large ones.
    return bool(np.count_nonzero(info.numpy()) if info.is_cpu else info.any())


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _are_ordinary(tensors: Sequence[Any]) -> bool:
    """Return whether nothing records, transforms or intercepts a call on these tensors."""
    if (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._has_torch_function(tensors)
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            return False
        if torch._C._dispatch_keys(tensor).raw_repr() & _SPECIAL_KEYS:
            return False
        if tensor.requires_grad and torch.is_grad_enabled():
            return False
    return True


def _needs_plain_derivatives() -> bool:
    """A registered operator has no forward mode, and torch.func cannot use its backward."""
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(
        transform.key() == torch._C._functorch.TransformType.Grad for transform in transforms
    )

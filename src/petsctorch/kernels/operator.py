"""What every factored operator shares: checked `multiply` and `solve`, autograd and vmap."""

import itertools
import math
import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from petsctorch.kernels.interception import are_ordinary, is_intercepted
from petsctorch.kernels.pages import on_huge_pages
from petsctorch.kernels.results import coincide, may_overlap

# A compiled graph can hold only tensors and numbers, so it names an operator by a handle.
_BY_HANDLE: weakref.WeakValueDictionary[int, "Operator"] = weakref.WeakValueDictionary()
# Torch keeps compiled gradients on disk, and must not take another process's operator for this one.
_HANDLES = itertools.count(secrets.randbits(62))


class Operator:
    """A square matrix in packed storage, factored once and applied often.

    A subclass writes `_multiply` and `_solve`, whose `x` and `out` are both (N,) or both (N, k),
    have any strides, and may be one tensor. Its `update` calls `_track`; given values that
    require gradients, it also needs `_plain_multiply`.
    """

    def __init__(
        self, vector_shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._vector_shape = tuple(vector_shape)
        self._rows = math.prod(vector_shape)
        self.shape = (self._rows, self._rows)
        self.dtype = dtype
        self.device = device
        self._tracked: tuple[Tensor, ...] = ()
        self._updates = 0
        self._register()

    def _register(self) -> None:
        self._handle = next(_HANDLES)
        _BY_HANDLE[self._handle] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    @property
    def nbytes(self) -> int:
        """The bytes of storage that the operator holds."""
        raise NotImplementedError

    def multiply(self, x: Tensor, *, transpose: bool = False, out: Tensor | None = None) -> Tensor:
        """Return A x, or Aᵀ x (never conjugated), in the shape of `x`.

        `x` is (N,), or (N, k) for k vectors; N may also be split as the operator's blocks are,
        such as (blocks, n). `out` may be `x` itself; any other overlap costs a copy.
        """
        return self._checked(x, False, transpose, out)

    def solve(self, b: Tensor, *, transpose: bool = False, out: Tensor | None = None) -> Tensor:
        """Return A⁻¹ b, or A⁻ᵀ b. Shapes and `out` are as for `multiply`."""
        return self._checked(b, True, transpose, out)

    def __matmul__(self, x: Tensor) -> Tensor:
        return self.multiply(x)

    def _multiply(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        raise NotImplementedError

    def _solve(self, b: Tensor, out: Tensor, transpose: bool) -> None:
        raise NotImplementedError

    def _write_diagonal(self, out: Tensor) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot give its diagonal")

    def _plain_multiply(self, values: Sequence[Tensor], x: Tensor, transpose: bool) -> Tensor:
        """Multiply an (N, k) tensor by the operator of `values`, in differentiable torch."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient for its values")

    def _track(self, *values: Tensor) -> None:
        """Note new values, and keep them if gradients must reach them."""
        if any(forward_ad.unpack_dual(value).tangent is not None for value in values):
            raise NotImplementedError("an operator's values have only reverse-mode derivatives")
        self._updates += 1
        wanted = torch.is_grad_enabled() and any(value.requires_grad for value in values)
        self._tracked = values if wanted else ()

    def _flat_shape(self, x: Tensor) -> tuple[int, ...]:
        name = type(self).__name__
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} applies to a torch.Tensor, not a {type(x).__name__}")
        if x.layout != torch.strided:
            raise TypeError(f"{name} applies to dense tensors, not {x.layout}")
        if x.dtype != self.dtype or x.device != self.device:
            raise TypeError(
                f"this {name} is {self.dtype} on {self.device}, "
                f"but the vector is {x.dtype} on {x.device}"
            )
        shape = x.shape
        if shape == (self._rows,) or shape == self._vector_shape:
            return (self._rows,)
        if shape and shape[:-1] in ((self._rows,), self._vector_shape):
            return (self._rows, shape[-1])
        accepted = " or ".join(map(str, dict.fromkeys([(self._rows,), self._vector_shape])))
        raise ValueError(
            f"a {name} of shape {self.shape} takes vectors of shape {accepted}, with one more "
            f"dimension at the end for several; got {tuple(shape)}"
        )

    def _checked(self, x: Tensor, solve: bool, transpose: bool, out: Tensor | None) -> Tensor:
        flat = self._flat_shape(x)
        if out is not None:
            _check_out(x, out)
        compiling = torch.compiler.is_compiling()
        if compiling or not _is_plain(x) or (self._tracked and torch.is_grad_enabled()):
            columns = x.reshape(self._rows, math.prod(flat[1:]))
            if compiling or torch.jit.is_tracing():
                result = _compiled(columns, self._handle, solve, transpose, list(self._tracked))
            else:
                result = _Apply.apply(columns, self, solve, transpose, *self._tracked)
            return result.reshape(x.shape) if out is None else out.copy_(result.reshape(x.shape))
        if out is None:
            return self._applied(x.reshape(flat), solve, transpose).view(x.shape)
        if (
            not _is_plain(out)
            or (x.shape != flat and not out.is_contiguous())
            or (may_overlap(x, out) and not coincide(x, out))
        ):
            return out.copy_(self._applied(x.reshape(flat), solve, transpose).view(x.shape))
        vectors = (x, out) if x.shape == flat else (x.reshape(flat), out.view(flat))
        (self._solve if solve else self._multiply)(*vectors, transpose)
        # Kernels write behind torch's back, and autograd may have saved the old values.
        torch.autograd.graph.increment_version(out)
        return out

    def _applied(self, x: Tensor, solve: bool, transpose: bool) -> Tensor:
        out = on_huge_pages(x.new_empty(x.shape))
        (self._solve if solve else self._multiply)(x, out, transpose)
        return out


def _check_out(x: Tensor, out: Tensor) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a torch.Tensor, not a {type(out).__name__}")
    if out.shape != x.shape or out.dtype != x.dtype or out.device != x.device:
        raise ValueError(
            f"out must be {tuple(x.shape)}, {x.dtype}, on {x.device}; "
            f"got {tuple(out.shape)}, {out.dtype}, on {out.device}"
        )
    if not out.is_contiguous() and any(
        size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)
    ):
        raise ValueError(f"out is expanded: with strides {out.stride()}, its elements overlap")


def _is_plain(x: Tensor) -> bool:
    """Return whether a kernel may use the numbers at this tensor's address, unseen by torch."""
    return not is_intercepted((x,)) and are_ordinary((x,))


def _remember(ctx: Any, operator: Operator, flags: Any, *tensors: Tensor) -> None:
    ctx.operator, ctx.flags, ctx.updates = operator, flags, operator._updates
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, gradient: Tensor, apply: Any) -> tuple[Tensor, list[Tensor]]:
    operator, (solve, transpose) = ctx.operator, ctx.flags
    if ctx.updates != operator._updates:
        raise RuntimeError(
            f"this {type(operator).__name__} was updated between the forward and backward passes; "
            "build a new one instead"
        )
    multiplied, *values = ctx.saved_tensors or [None]
    adjoint = apply(gradient.conj(), not transpose, values).conj()
    if not values:
        return adjoint, []
    # d(A⁻¹ b) = -A⁻¹ dA (A⁻¹ b), so a solve needs only the derivative of the product too.
    pull_back = torch.func.vjp(
        lambda *values: operator._plain_multiply(values, multiplied, transpose), *values
    )[1]
    return adjoint, list(pull_back(-adjoint if solve else gradient))


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, operator: Operator, solve: bool, transpose: bool, *_: Tensor) -> Tensor:
        if _is_plain(x):
            return operator._applied(x, solve, transpose)
        return _dispatched(x, operator._handle, solve, transpose)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, operator, solve, transpose, *values = inputs
        saved = [output if solve else x, *values] if values else []
        _remember(ctx, operator, (solve, transpose), *saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        def apply(x: Tensor, transpose: bool, values: list[Tensor]) -> Tensor:
            return _Apply.apply(x, ctx.operator, ctx.flags[0], transpose, *values)

        adjoint, of_values = _gradients(ctx, gradient, apply)
        return adjoint, None, None, None, *of_values

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Apply.apply(tangent, ctx.operator, *ctx.flags)

    @staticmethod
    def vmap(_: Any, dims: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        return _as_columns(_Apply.apply, dims, x, *rest)


def _as_columns(apply: Any, dims: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    """Be the rule for vmap: a batch of vectors is more right-hand sides."""
    columns = x.movedim(dims[0], -1)
    return apply(columns.flatten(1), *rest).reshape(columns.shape), 2


# Autograd's batched gradients cannot pass through an operator that takes a list, as the next does.
@torch.library.custom_op("petsctorch::apply_packed", mutates_args=())
def _dispatched(x: Tensor, handle: int, solve: bool, transpose: bool) -> Tensor:
    return _BY_HANDLE[handle]._applied(x, solve, transpose)


@torch.library.custom_op("petsctorch::apply_operator", mutates_args=())
def _compiled(x: Tensor, handle: int, solve: bool, transpose: bool, values: list[Tensor]) -> Tensor:
    return _BY_HANDLE[handle]._applied(x, solve, transpose)


def _set_up_compiled(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, handle, solve, transpose, values = inputs
    # From its second operator on, a compiled function's handle is symbolic.
    _Apply.setup_context(ctx, (x, _BY_HANDLE[int(handle)], solve, transpose, *values), output)


def _backward_compiled(ctx: Any, gradient: Tensor) -> Any:
    def apply(x: Tensor, transpose: bool, values: list[Tensor]) -> Tensor:
        return _compiled(x, ctx.operator._handle, ctx.flags[0], transpose, values)

    adjoint, of_values = _gradients(ctx, gradient, apply)
    return adjoint, None, None, None, of_values


for _operator in (_dispatched, _compiled):
    _operator.register_fake(lambda x, *_: x.new_empty(x.shape))
_compiled.register_vmap(lambda _, *arguments: _as_columns(_compiled, *arguments))
_compiled.register_autograd(_backward_compiled, setup_context=_set_up_compiled)

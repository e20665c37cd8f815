"""The cells' steps undone in batched torch calls, with autograd; `reverse` has the formulas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from petsctorch import kernels
from petsctorch.codegen.tracing.calls import tensors_in
from petsctorch.codegen.tracing.weights import StandIns
from petsctorch.models.cell_inputs import Inputs, among, as_columns
from petsctorch.models.cells import eager
from petsctorch.models.cells.reverse import ERROR, FADED, SIZE, VALUE, Gradient, uneven
from petsctorch.models.cells.rodas import RODAS4
from petsctorch.models.cells.tape import LENGTH, STATE, Tape, time_in
from petsctorch.models.pointwise import Pointwise
from petsctorch.runtime.gradients import warn_user

_THRESHOLDS = {
    *("gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "sign", "sgn"),
    *("heaviside", "floor", "ceil", "round", "trunc", "frac", "fmod", "remainder", "mod", "rmod"),
    *("floordiv", "floor_divide", "long", "int", "bucketize", "searchsorted"),
}


class _Uses(TorchFunctionMode):
    """Notes the names of the functions that get a tensor which requires a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            self.names.add(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})


class _Evaluation:
    """The function at one stage, with its graph."""

    def __init__(
        self,
        function: Pointwise,
        y: torch.Tensor,
        t: torch.Tensor,
        inputs: Inputs,
        names: Sequence[str],
        weights: StandIns,
    ) -> None:
        self.y, self.t = y.clone().requires_grad_(), t.clone().requires_grad_()
        self._own = {name: inputs[name].clone().requires_grad_() for name in names}
        self._weights = weights
        self.f = function.followed(self.y, self.t, inputs | self._own, weights)

    def gradient(self, total: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a scalar's derivatives by each cell's variables, and by the weights."""
        found, pooled = self._weights.gradients(total, [self.y, *self._own.values()])
        return as_columns({str(at): each for at, each in enumerate(found)}, found[0]), pooled


class EagerReverse:
    """A `Reverse`, by the state, the inputs of these `names` and the `weights`.

    `y`, `t` and `inputs` are those of some cells, on which the function is tried.
    """

    can_jump, takes_stand_in = True, False

    def __init__(
        self,
        function: Pointwise,
        names: Sequence[str],
        weights: Sequence[torch.Tensor],
        cells: tuple[torch.Tensor, torch.Tensor, Inputs],
    ) -> None:
        self._function, self._names = function, names
        y, t, inputs = cells
        self.width = y.shape[1] + sum(inputs[name][0].numel() for name in names)
        self.pooled = sum(weight.numel() for weight in weights)
        with torch.enable_grad():
            self._weights = StandIns(weights)
            own = inputs | {name: inputs[name].clone().requires_grad_() for name in names}
            with _Uses() as of_parameters:
                function.followed(y, t, own, self._weights)
            with _Uses() as of_any:
                function.followed(y.clone().requires_grad_(), t, own, self._weights)
        compares = any(name.strip("_") in _THRESHOLDS for name in of_any.names)
        self.can_jump_in_time = compares and function.takes("t")
        if not of_parameters.names.isdisjoint(("item", "__float__")):
            warn_user(
                "the reaction turns a parameter or a weight that requires a gradient into a Python "
                "number, as by float() or item(); the gradient leaves out that use of it"
            )

    def rates(self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        return self._function.rates(y, t, inputs)

    def sweep(
        self, tape: Tape, ends: torch.Tensor, inputs: Inputs, gradient: Gradient, stand_in: float
    ) -> None:
        n, sums, starts, lengths = ends.shape[1], gradient.cells, tape.starts, tape.lengths
        for back in range(1, int(lengths.max()) + 1):
            cells = (lengths >= back).nonzero()[:, 0]
            rows, own = tape.rows[(starts + lengths - back)[cells]], sums[cells]
            with torch.enable_grad():
                changes, pooled = self._undone(rows, among(inputs, cells), own[:, :, :n])
            faded = FADED * own[:, VALUE, :n].abs()
            size = own[:, SIZE, :n].maximum(faded.maximum(changes[:, SIZE, :n].abs()))
            changes[:, SIZE] = changes[:, SIZE].abs() + changes[:, VALUE].abs()
            pooled[SIZE] = pooled[SIZE].abs() + pooled[VALUE].abs()
            own += changes
            own[:, SIZE, :n] = size
            sums[cells] = own
            gradient.pooled += pooled

    def _undone(
        self, rows: torch.Tensor, inputs: Inputs, adjoints: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return what one step adds to the parts of a `Gradient`."""
        y, h, n = rows[:, STATE:], rows[:, LENGTH, None], adjoints.shape[2]
        at: list[_Evaluation] = []

        def rates_at(argument: torch.Tensor, node: float) -> torch.Tensor:
            time = time_in(rows, node)
            at.append(
                _Evaluation(self._function, argument, time, inputs, self._names, self._weights)
            )
            return at[-1].f.detach()

        jacobian, by_time = self._function.linearised(y, time_in(rows), inputs)[1:]
        factors = eager.factored(jacobian, h)
        increments = eager.stages(y, h, factors, rates_at(y, 0.0), by_time, rates_at)[1]

        def solved(right: torch.Tensor) -> torch.Tensor:
            return kernels.lu_solve(*factors, right[..., None], adjoint=True)[..., 0]

        def through_stages(new: torch.Tensor, estimate: torch.Tensor) -> list[Any]:
            rights = [*(weight * new for weight in RODAS4.a[-1]), new + estimate]
            parts, first, bent = [], at[0], y.new_zeros(())
            for stage in reversed(range(RODAS4.stages)):
                u = solved(rights[stage])
                parts.append(at[stage].gradient((at[stage].f * u).sum()))
                for earlier in range(stage):
                    rights[earlier] += RODAS4.a[stage][earlier] * parts[-1][0][:, :n]
                    rights[earlier] += RODAS4.c[stage][earlier] / h * u
                # The empty sum keeps a rate that depends on nothing differentiable.
                total = (first.f * u).sum() + first.t[:0].sum()
                by_y, by_t = torch.autograd.grad(
                    total, (first.y, first.t), create_graph=True, materialize_grads=True
                )
                bent = bent + (by_y * increments[stage]).sum()
                bent = bent + RODAS4.drift[stage] * (by_t * h[:, 0]).sum()
            parts.append(first.gradient(bent))
            return list(map(sum, zip(*parts, strict=True)))

        value, error = adjoints[:, VALUE], adjoints[:, ERROR]
        u = solved(value * y.new_tensor(uneven(n)))
        size = at[0].gradient((at[0].f * u).sum())
        parts = through_stages(value, torch.zeros_like(value)), through_stages(error, value), size
        cells, pooled = zip(*parts, strict=True)
        return torch.stack(cells, dim=1), torch.stack(pooled)

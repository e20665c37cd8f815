"""Call a user's pointwise torch function eagerly, for its values or its derivatives."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from petsctorch.codegen.tracing.calls import Unbroken, Widening
from petsctorch.codegen.tracing.weights import StandIns, Watcher
from petsctorch.models.cell_inputs import Inputs

MIXES_CELLS = (
    "the reaction mixes cells; species are the last axis, so take them with y[..., i], and give "
    "stack and reductions dim=-1; t and the parameters have a value for each cell too"
)
_DIFFERENCE = 2.0**-26
_MIXED_PRECISION = re.compile("dtype|double|float", re.IGNORECASE)


class Pointwise:
    """Calls `function(y, t=..., **inputs)`, passing the time only if it names `t`.

    Here `y` is (cells, n), `t` is (cells,) and each input is (cells, ...).
    """

    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        if not callable(function):
            raise TypeError(f"the reaction must be a function, not {function!r}")
        self._function, self.needs_widening, self._needs_copies = function, False, False
        self._watcher: Watcher | None = None
        self.source: object = function  # All that the user may change in it.
        try:
            signature = inspect.signature(getattr(function, "forward", function))
            self._arguments = list(signature.parameters)
        except ValueError:  # Built-in functions have no signature.
            self._arguments = []
        if self._arguments[:1] == ["t"]:
            raise TypeError("the reaction takes the state first: write (y, t), not (t, y)")

    def takes(self, name: str) -> bool:
        return name in self._arguments[1:]

    def rates(self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Return the function's value, (cells, n)."""
        keywords = inputs | ({"t": t} if self.takes("t") else {})
        try:
            rates = self.called(y, keywords)
        except (RuntimeError, ValueError, IndexError) as error:
            if self._is_for_one_cell(y, keywords):
                raise ValueError(MIXES_CELLS) from error
            shapes = "".join(f", {name} {tuple(value.shape)}" for name, value in keywords.items())
            error.add_note(
                f"(the reaction got a row for each cell: the state {tuple(y.shape)}{shapes}; "
                "y.unbind(-1) gives the species, and k[..., None] * y scales them all)"
            )
            raise
        if not isinstance(rates, torch.Tensor):
            raise TypeError(
                f"the reaction returned a {type(rates).__name__}, not a tensor; "
                "join the species with torch.stack([...], dim=-1)"
            )
        if rates.shape != y.shape:
            raise ValueError(
                f"the reaction returned shape {tuple(rates.shape)} for a state of shape "
                f"{tuple(y.shape)}; it must map (..., {y.shape[-1]}) to the same shape"
                + f"; {MIXES_CELLS}"
                * self._is_for_one_cell(y, keywords)
            )
        return rates.to(y.dtype)

    def called(self, y: torch.Tensor, keywords: Inputs) -> Any:
        """Return whatever the function does, on copies of its arguments."""

        def call() -> Any:
            # The copies let a function change its arguments in place without harm.
            return self._function(y.clone(), **{k: value.clone() for k, value in keywords.items()})

        if not self.needs_widening:  # It would slow every operation of the others.
            try:
                return call()
            except RuntimeError as error:
                if not _MIXED_PRECISION.search(str(error)):
                    raise
        with Widening():
            rates = call()
        self.needs_widening = True
        return rates

    def _is_for_one_cell(self, y: torch.Tensor, keywords: Inputs) -> bool:
        """Recognise SciPy's habit, of taking the species as y[0], y[1] and so on."""
        with contextlib.suppress(Exception):
            own = {name: value[0] for name, value in keywords.items()}
            if self.called(y[0], own).shape != y.shape[1:]:
                return False
            # With only the parameters as for one cell, a missing k[..., None] would do no harm.
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                cells = y[[0] * (y.shape[1] + 1)]
                return self.called(cells, own).shape != cells.shape
            return True
        return False

    def sampled(
        self, y: torch.Tensor, last_y: torch.Tensor, times: torch.Tensor, inputs: Inputs
    ) -> torch.Tensor:
        """Return (count, cells, n) values on the way to `last_y`, at (count, cells) `times`."""
        shares = torch.linspace(0, 1, len(times), dtype=y.dtype, device=y.device)
        path = (y + shares[:, None, None] * (last_y - y)).flatten(0, 1)
        rows = torch.arange(len(y), device=y.device).repeat(len(times))
        repeated = {name: tensor[rows] for name, tensor in inputs.items()}
        with torch.no_grad():
            return self.rates(path, times.flatten(), repeated).reshape(*times.shape, -1)

    def linearised(
        self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the value, its (cells, n, n) derivative by `y` and its derivative by `t`.

        The derivatives are finite, even for √y at 0 or in a branch that `where` leaves out.
        """
        rates, jacobian, by_time = self._differentiated_despite_writes(y, t, inputs)
        columns = [*jacobian.unbind(2), by_time]
        sums = torch.cat([jacobian.sum(dim=(0, 1)), by_time.sum()[None]])
        for variable in (~sums.isfinite()).nonzero()[:, 0].tolist():
            column = columns[variable]
            for side in (1, -1):  # The function may have no value on one side.
                moved = torch.cat([y, t[:, None]], dim=1)
                size = moved[:, variable].abs()
                step = side * _DIFFERENCE * torch.where(size == 0, _DIFFERENCE, size)
                moved[:, variable] += step
                slope = (self.rates(moved[:, :-1], moved[:, -1], inputs) - rates) / step[:, None]
                column.copy_(column.where(column.isfinite(), slope))
                if column.isfinite().all():
                    break
            column.nan_to_num_(0, 0, 0)
        return rates, jacobian, by_time

    def followed(
        self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs, weights: StandIns
    ) -> torch.Tensor:
        """Return the value with a graph, through whatever would break that. Needs autograd on."""
        with self._saving(), Unbroken(), weights:
            return self.rates(y, t, inputs)

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher | None) -> Iterator[None]:
        """Show the watcher each call of `linearised` in this block."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def _saving(self) -> contextlib.AbstractContextManager[None]:
        """After `r = x.exp()`, `r *= k` overwrites what autograd needs, unless it keeps copies."""
        return saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy)

    def _differentiated_despite_writes(
        self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if not self._needs_copies:
            try:
                return self._differentiated(y, t, inputs)
            except RuntimeError as error:
                if "inplace operation" not in str(error):
                    raise
            self._needs_copies = True
        with self._saving():
            return self._differentiated(y, t, inputs)

    def _differentiated(
        self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            variables = y.clone().requires_grad_(), t.clone().requires_grad_()
            with Unbroken(), self._watcher or contextlib.nullcontext():
                rates = self.rates(*variables, inputs)
            # The empty sum keeps a rate that depends on nothing differentiable.
            totals = rates.sum(dim=0) + variables[1][:0].sum()
            # Cells are independent, so one pass per species gives that row for all of them.
            options: dict[str, Any] = {"retain_graph": True, "materialize_grads": True}
            rows = [torch.autograd.grad(total, variables, **options) for total in totals]
        by_y, by_t = (torch.stack(parts, dim=1).detach() for parts in zip(*rows, strict=True))
        return rates.detach(), by_y, by_t

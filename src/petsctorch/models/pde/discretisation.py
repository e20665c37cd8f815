"""Bind a function to a model's inputs: compiled if that is possible, and otherwise eagerly."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from petsctorch.codegen.cellwise import can_run
from petsctorch.codegen.notice import compiling
from petsctorch.codegen.tracing.calls import Untraceable
from petsctorch.codegen.tracing.trace import MixesCells
from petsctorch.codegen.tracing.weights import Weights, weights_of
from petsctorch.grid.grid import Grid
from petsctorch.models.pde.compiled import Compiled, Formulas
from petsctorch.models.pde.eager import Eager
from petsctorch.models.pde.evaluator import Evaluator
from petsctorch.models.pde.function import Function
from petsctorch.models.pde.inputs import Inputs, Windows
from petsctorch.models.pde.local import Local
from petsctorch.models.pde.neighbours import About, Neighbours
from petsctorch.models.pde.operators import MIXES_CELLS
from petsctorch.models.pde.setting import STATE, Offset, Setting
from petsctorch.models.pde.survey import offsets_read, survey
from petsctorch.models.pde.traced import Traced
from petsctorch.models.reaction import Reaction
from petsctorch.runtime.partition import AXIS_NAMES
from petsctorch.runtime.together import failing_together, lowest_rank

# Constant functions serve many short-lived models, such as those of PyClaw's implicit diffusion.
_MOST_KEPT = 16
_kept: dict[tuple[Callable[..., Tensor], Setting], tuple[Sequence[About], Formulas]] = {}


class Discretisation:
    """A function on a rank's cells. It holds no PETSc object. Creation and `renew` are collective.

    Args:
        state: (cells, species), on the device. Its first cell is the example for tracing.
    """

    def __init__(
        self, function: Function, inputs: Inputs, state: Tensor, time: float, *, compile: bool
    ) -> None:
        self.function, self.inputs, setting = function, inputs, inputs.setting
        comm, formulas = inputs.mesh.grid.comm, None
        self._examples, self._time = inputs.examples(state, time), time
        if function.is_constant and (function.rate, setting) in _kept:
            self._facts, formulas = _kept[function.rate, setting]
        with failing_together(comm):
            if formulas is None:
                self._facts = survey(function, setting, self._examples)
                if function.is_constant or (compile and can_run(state)):
                    formulas = self._traced()
        self.is_compiled = lowest_rank(comm, formulas is None) is None
        self._locals: dict[bool, Local] = {}
        self._reactions: dict[bool, Reaction] = {}
        self.formulas = formulas if self.is_compiled else None
        self.evaluator: Evaluator
        if formulas is not None and self.is_compiled:
            if not function.is_constant:  # A trace takes len(u) for a constant.
                with failing_together(comm):
                    self._local(True).require_any_count(self._examples)
            self.evaluator = Compiled(formulas, inputs, self._windows(formulas.reaches))
        else:
            self.evaluator = self._eager()

    def renew(self, inputs: Inputs, time: float) -> bool:
        """Take new values, unless they or the function now need a new discretisation."""
        comm = inputs.mesh.grid.comm
        with failing_together(comm):
            fits = inputs.setting == self.inputs.setting and self.evaluator.fits()
        if lowest_rank(comm, not fits) is not None:
            return False
        self.evaluator.windows.renew(None if inputs is self.inputs else inputs)
        self.inputs, self._time, self._reactions = inputs, time, {}
        return True

    def weights(self) -> Weights:
        """Return what the function closes over that requires a gradient. Not collective."""
        if self.formulas is not None:
            return self.formulas.traced.weights
        known = self.inputs.setting, self._examples
        return Weights(weights_of(lambda: self.function(*known, Neighbours(self._facts))))

    def local(self, y: Tensor, *, sloping: bool = False) -> Reaction:
        """Return the local terms for cells like `y`. Not collective.

        With `sloping`, the terms between cells count too, so that events in them show.
        """
        if sloping not in self._reactions:
            example = self._examples[STATE].expand_as(y)
            self._reactions[sloping] = self._local(sloping).bound(self.inputs, example, self._time)
        return self._reactions[sloping]

    def _local(self, sloping: bool) -> Local:
        if sloping not in self._locals:
            known = self.function, self.inputs.setting, self._examples, self._facts
            self._locals[sloping] = Local(*known, compile=self.is_compiled, sloping=sloping)
        return self._locals[sloping]

    def _traced(self) -> Formulas | None:
        function, setting = self.function, self.inputs.setting
        try:
            with compiling("the rate"), torch.inference_mode(False):
                formulas = Formulas(Traced(function, setting, self._examples, self._facts))
        except MixesCells:
            raise ValueError(MIXES_CELLS) from None
        except Untraceable as reason:
            warnings.warn(
                f"the rate runs eagerly, which is many times slower, because {reason}", stacklevel=6
            )
            return None
        if function.is_constant:
            if len(_kept) == _MOST_KEPT:
                del _kept[next(iter(_kept))]
            _kept[function.rate, setting] = self._facts, formulas
        return formulas

    def _eager(self) -> Eager:
        function, inputs, setting = self.function, self.inputs, self.inputs.setting
        comm = inputs.mesh.grid.comm
        with failing_together(comm):
            own = offsets_read(function, setting, self._examples, self._facts)
            if function.expression is None:
                self._local(True).require_independent_cells(self._examples, self._time)
        offsets, reach = comm.allreduce(own[0], op=set.union), own[1]
        reaches = dict.fromkeys(setting.inputs, reach)
        if all(sum(map(bool, offset)) < 2 for offset in offsets):
            reaches |= dict.fromkeys(inputs.conditions.specs, (0,) * setting.dim)
        fits = partial(_is_unchanged, function, setting, self._examples, self._facts, own)
        return Eager(function, inputs, self._windows(reaches), self._facts, offsets, fits)

    def _windows(self, own: Mapping[str, Offset]) -> Windows:
        grid = self.inputs.mesh.grid
        widest = grid.comm.allreduce(dict(own), op=_widest)
        reaches = {name: widest[name] for name in self.inputs.setting.inputs if name in widest}
        _require_room(grid, tuple(map(max, zip(*reaches.values(), strict=True))))
        return Windows(self.inputs, reaches, self._examples[STATE].device)


def _is_unchanged(
    function: Function,
    setting: Setting,
    examples: Mapping[str, Tensor],
    facts: Sequence[About],
    read: tuple[set[Offset], Offset],
) -> bool:
    is_alike = survey(function, setting, examples) == facts
    return is_alike and offsets_read(function, setting, examples, facts) == read


def _widest(first: dict[str, Offset], second: dict[str, Offset]) -> dict[str, Offset]:
    both = first | second
    return {name: tuple(map(max, reach, first.get(name, reach))) for name, reach in both.items()}


def _require_room(grid: Grid, reach: Offset) -> None:
    """Every rank knows all parts, so all raise."""
    for name, width, parts in zip(AXIS_NAMES, reach, grid.ownership_ranges, strict=False):
        if min(parts) < width:
            cure = "use fewer ranks, other proc_sizes or more cells" if parts[1:] else "add cells"
            raise ValueError(
                f"the rate reaches {width} cells along {name}, but a rank has only {min(parts)} "
                f"there; {cure}"
            )

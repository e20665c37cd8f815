"""Run a traced rate and its Jacobian as kernels.

The core of a rank's cells reads the Vec itself, in a kernel that knows no boundary. A second serves
the thin shell around it, from a window of which only that shell is ever filled.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from mpi4py import MPI
from torch import Tensor

from petsctorch.codegen.backends import backend_for, forced
from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.graph import ZERO
from petsctorch.codegen.program import FLAG
from petsctorch.codegen.terms import Term
from petsctorch.models.pde.boxes import Box, Formula, Window, shell, vector_like
from petsctorch.models.pde.evaluator import JacobianWriter
from petsctorch.models.pde.inputs import Ghosted, Inputs, Windows
from petsctorch.models.pde.setting import (
    INERTIA,
    MASK,
    SHIFT,
    SLOPE,
    STATE,
    TIME,
    UNITS,
    WEIGHTS,
    Entry,
    Offset,
)
from petsctorch.models.pde.traced import Traced

# A smaller core is worth no kernel of its own, and a smaller box that is rarely run none at all.
SMALLEST_CORE, _SMALLEST_COMPILED = 1 << 15, 1 << 12
# There a copy of so many cells should take about as long as the shell's dozen launches.
_SMALLEST_CORE_ON_A_GPU = 1 << 23


class Formulas:
    """The programs of a traced rate, each made when it is first needed. Not collective."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self._made: dict[tuple[object, ...], Formula] = {}
        self._read = traced.read_by(traced.rates).values()

    @cached_property
    def reaches(self) -> dict[str, Offset]:
        """How far each input is read."""
        found = {STATE: self.traced.centre}
        for name, offset, _ in self._read:
            found[name] = tuple(map(max, found.get(name, self.traced.centre), map(abs, offset)))
        return found

    @cached_property
    def margin(self) -> Offset:
        """The layers of a rank's cells that may read a ghost, or the mark of a boundary's cell."""
        margin = list(self.reaches[STATE])
        for face in self.traced.setting.conditions:
            steps = (at[face.axis] for name, at, _ in self._read if name == face.input("cells"))
            margin[face.axis] = max([margin[face.axis], *(face.side * n + 1 for n in steps)])
        return tuple(margin)

    @cached_property
    def entries_read(self) -> dict[Entry, set[str]]:
        """The inputs of each entry of the Jacobian."""
        traced = self.traced
        found = {entry: traced.read_by([node]).values() for entry, node in traced.jacobian.items()}
        names = {entry: {leaf.name for leaf in leaves} for entry, leaves in found.items()}
        return names | {entry: {STATE} for entry in traced.jumps}

    def rows(self, has_slope: bool, checks_state: bool, is_inside: bool) -> Formula:
        """With `checks_state`, a cell that reads a state that is not finite is not flagged."""

        def outputs() -> dict[str, list[Term]]:
            leaf, species = self.traced.leaf, range(self.traced.setting.species)
            f = [Term(self.traced.graph, node) for node in self.traced.rates]
            out = [f[i] * (leaf(WEIGHTS, i) / leaf(UNITS, i)) for i in species]
            if has_slope:
                weights = [leaf(WEIGHTS, i) * leaf(INERTIA, i) for i in species]
                out = [weights[i] * leaf(SLOPE, i) - out[i] for i in species]
            u = [leaf(name, entry, at) for name, at, entry in self._read if name == STATE]
            flag = (
                sum(f[1:], f[0])
                .is_finite()
                .where(0, sum(u, f[0].like(0)).is_finite() if checks_state else 1)
            )
            return {"out": out, FLAG: [flag]}

        return self._formula(("rows", has_slope, checks_state), is_inside, outputs)

    def entries(self, entries: Sequence[Entry], has_shift: bool, is_inside: bool) -> Formula:
        def outputs() -> dict[str, list[Term]]:
            traced, leaf = self.traced, self.traced.leaf
            found: dict[str, list[Term]] = {}
            for entry in entries:
                _, row, column = entry
                factor = -leaf(WEIGHTS, row)
                if row != column:
                    factor *= leaf(UNITS, column) / leaf(UNITS, row)
                value = factor * Term(traced.graph, traced.jacobian.get(entry, ZERO))
                if has_shift and _array_of(entry) == "diagonal":
                    value += leaf(WEIGHTS, row) * leaf(INERTIA, row) * leaf(SHIFT)
                found.setdefault(_array_of(entry), []).append(value)
            return found

        return self._formula((*entries, has_shift), is_inside, outputs)

    def _formula(
        self, key: tuple[object, ...], is_inside: bool, outputs: Callable[[], dict[str, list[Term]]]
    ) -> Formula:
        if (key, is_inside) not in self._made:
            nodes = {name: [term.node for term in terms] for name, terms in outputs().items()}
            if is_inside:
                nodes = {name: self.traced.inside(each) for name, each in nodes.items()}
            self._made[key, is_inside] = Formula(self.traced, nodes)
        return self._made[key, is_inside]


def _array_of(entry: Entry) -> str:
    offset, row, column = entry
    return "others" if any(offset) or row != column else "diagonal"


class Compiled:
    """An `Evaluator`. The `windows` cover the reaches of all ranks' formulas."""

    def __init__(self, formulas: Formulas, inputs: Inputs, windows: Windows) -> None:
        self._formulas, self.windows, self._setting = formulas, windows, inputs.setting
        self._grid = grid = inputs.mesh.grid
        reach, species, like = windows.reaches[STATE], inputs.setting.species, windows[UNITS]
        self._ghosted = Ghosted(grid, reach, species, like.device)
        self._vector, extents = vector_like(grid.shape, species), grid.shape[::-1]
        boxes, core = shell(extents, tuple(map(max, formulas.margin, reach)))
        widths = tuple(2 * max(pair) for pair in zip(formulas.margin, reach, strict=True))
        copied, uncopied = shell(extents, widths)
        self._boxes = [*((box, False) for box in boxes), (core, True)]
        smallest = SMALLEST_CORE if like.is_cpu else _SMALLEST_CORE_ON_A_GPU
        if math.prod(map(len, core)) < smallest or min(map(len, uncopied)) < 2:
            copied = [tuple(map(range, extents))]
            self._boxes = [(copied[0], False)]
        self._copies = []
        for box in copied:
            cells = tuple(slice(each.start, each.stop) for each in box[::-1])
            source = self._vector.values[cells]
            layout = source.shape, source.stride(), source.storage_offset()
            self._copies.append((self._ghosted.owned[cells], *layout))
        self._flags = [
            like.new_zeros(math.prod(map(len, box)), dtype=torch.uint8)
            if backend_for(like) == "triton"
            else None
            for box, _ in self._boxes
        ]
        self._kernels: dict[bool, list[Boxwise]] = {}

    def fits(self) -> bool:
        return not self._formulas.traced.has_changed()

    def load(self, v: Tensor, *, exchange: bool = True) -> None:
        for target, shape, strides, start in self._copies:
            target.copy_(v.as_strided(shape, strides, v.storage_offset() + start))
        if exchange:
            self._ghosted.exchange()

    def write_rows(self, v: Tensor, v_dot: Tensor | None, out: Tensor) -> bool:
        has_slope, given = v_dot is not None, {"out": out, "v_dot": v if v_dot is None else v_dot}
        if has_slope in self._kernels:
            is_flagged = self._run(self._kernels[has_slope], v, given)
            # Where the state is bad already, the fault lies elsewhere.
            return not (is_flagged and self._ghosted.whole.isfinite().all() and v.isfinite().all())
        kernels, species = [], range(self._setting.species)
        for box, is_inside in self._boxes:
            outputs = {"out": [self._vector.view(box, (0,) * len(box), i) for i in species]}
            formula = self._formulas.rows(has_slope, self._flags[0] is not None, is_inside)
            kernels.append(formula.bound(box, self._windows(is_inside), outputs))
        self._kernels[has_slope] = kernels
        return self.write_rows(v, v_dot, out)

    def flagged_cell(self, *, forget: bool = False) -> int | None:
        for (box, _), flags in zip(self._boxes, self._flags, strict=True):
            if flags is not None and forget:
                flags.zero_()
            elif flags is not None and flags.any():
                rest, cell, stride = int(flags.argmax()), 0, 1
                for cells, extent in zip(box, self._grid.shape[::-1], strict=True):
                    rest, place = divmod(rest, len(cells))
                    cell, stride = cell + stride * cells[place], stride * extent
                return cell
        return None

    @cached_property
    def _varying(self) -> dict[Entry, set[int] | None]:
        """The axes along which each entry of a block varies, or None if it moves with v or t."""
        setting, centre = self._setting, self._formulas.traced.centre
        diagonal = {(centre, i, i): set[str]() for i in range(setting.species)}
        own = diagonal | self._formulas.entries_read
        read = self._grid.comm.allreduce(own, op=_united)  # Ranks may close over other zeros.
        by_offset: dict[Offset, set[str]] = {centre: {MASK} & setting.inputs.keys()}
        for (offset, _, _), names in read.items():
            by_offset.setdefault(offset, set()).update(names)
        moving = {STATE, TIME, *self.windows.moving}
        if any(names & moving for names in by_offset.values()):
            by_offset[centre].add(STATE)
        shape = self.windows[INERTIA].shape[-2::-1]
        rows = self._grid.comm.allreduce(max(shape) > 1, MPI.LOR)
        axes = {
            offset: None
            if names & moving
            else {a for n in names | ({STATE} if rows else set()) for a in setting.inputs[n].axes}
            for offset, names in by_offset.items()
        }
        return {entry: axes[entry[0]] for entry in sorted(read)}

    @property
    def pattern(self) -> dict[Entry, tuple[int, ...]]:
        extents = list(enumerate(self._grid.shape[::-1]))[::-1]
        return {
            entry: tuple(n if axes is None or axis in axes else 1 for axis, n in extents)
            for entry, axes in self._varying.items()
        }

    @property
    def is_linear(self) -> bool:
        return None not in self._varying.values()

    def jacobian_writer(self, entries: Mapping[Entry, Tensor]) -> JacobianWriter:
        def bound(group: list[Entry], box: Box, has_shift: bool, is_inside: bool) -> Boxwise:
            outputs: dict[str, list[Tensor]] = {}
            for entry in group:
                view = Window(entries[entry], (0,) * len(box)).view(box, (0,) * len(box))
                outputs.setdefault(_array_of(entry), []).append(view)
            formula = self._formulas.entries(group, has_shift, is_inside)
            return formula.bound(box, self._windows(is_inside), outputs)

        groups: dict[tuple[int, ...] | None, list[Entry]] = {}
        for entry, shape in self.pattern.items():
            groups.setdefault(None if self._varying[entry] is None else shape, []).append(entry)
        moving = groups.pop(None, [])
        kernels = [bound(moving, box, True, is_core) for box, is_core in self._boxes if moving]
        resting = [
            (bound(group, tuple(map(range, shape[::-1])), False, False), math.prod(shape))
            for shape, group in groups.items()
            if shape is not None
        ]

        def write(v: Tensor, keeps_resting: bool) -> None:
            for kernel, cells in () if keeps_resting else resting:
                with forced("torch") if cells < _SMALLEST_COMPILED else contextlib.nullcontext():
                    kernel()
            self._run(kernels, v, {})

        return write

    def _run(self, kernels: Sequence[Boxwise], v: Tensor, given: dict[str, Tensor]) -> bool:
        is_flagged = False
        for kernel, (_, is_inside), flags in zip(kernels, self._boxes, self._flags, strict=False):
            is_flagged |= kernel(flags, v=v, **given) if is_inside else kernel(flags, **given)
        return is_flagged

    def _windows(self, is_inside: bool) -> dict[str, Window]:
        reaches, centre = self.windows.reaches, self._formulas.traced.centre
        found = {n: Window(values, reaches.get(n, centre)) for n, values in self.windows.items()}
        state = self._vector if is_inside else Window(self._ghosted.whole, reaches[STATE])
        return found | {STATE: state, SLOPE: self._vector}


def _united(first: dict[Entry, set[str]], second: dict[Entry, set[str]]) -> dict[Entry, set[str]]:
    return {key: first.get(key, set()) | second.get(key, set()) for key in first | second}

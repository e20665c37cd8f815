"""Run a program at every point of a box, on strided views: in one CPU kernel or Triton launch."""

import copy
import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from petsctorch.codegen.backends import backend_for
from petsctorch.codegen.program import FLAG, Program
from petsctorch.codegen.streams import Box, Plan, Shifts, Views, described, reaches, tensors_in

Argument = torch.Tensor | float
# Takes the plan's arguments, each tensor starting where its streams count from, and the flags.
Runner = Callable[[Sequence[Argument], torch.Tensor | None], bool]


class Boxwise:
    """A program, bound to views of a (z, y, x) box. It is compiled on its first call.

    One kernel serves all boxes whose views are laid out alike along x.

    Args:
        views: For each array, the view for each of its entries, or None for one that is never
            read. They broadcast to the box's shape. Those of one array lie in one storage, of
            float32 or float64, which is kept alive. If it is on the "meta" device, each call must
            give a tensor in its place. An input with no views is one number, given at each call.
            An output may be the very memory of an input, and may interleave with other inputs;
            but no point may read what another writes.
        dtype: That of the arithmetic.
    """

    def __init__(self, program: Program, views: Views, dtype: torch.dtype = torch.float64) -> None:
        self._program = program
        self._plan, self._box = described(program, views, dtype)
        reach = reaches(self._plan, self._box)
        self._arguments: list[Argument | None] = []
        self._slots: dict[str, tuple[int, torch.dtype | None, int]] = {}
        for at, name in enumerate(self._plan.arguments):
            whole = _storage_of(name, tensors_in(views[name])) if name in reach else None
            self._arguments.append(None if whole is None or whole.is_meta else whole)
            self._slots[name] = at, None if whole is None else whole.dtype, reach.get(name, 0)
            if isinstance(views.get(name), Shifts) and whole is not None:
                assert min(views[name][1]) >= 0 and reach[name] <= len(whole), name  # type: ignore[arg-type]
        self._needed = {
            name for name, (at, *_) in self._slots.items() if self._arguments[at] is None
        }
        self._run: Runner | None = None

    def moved(self, distances: Mapping[str, int]) -> "Boxwise":
        """Return the kernel for views that lie so many entries further on in their storages."""
        other = copy.copy(self)
        other._arguments = self._arguments.copy()
        for name, distance in distances.items():
            at, _, reach = self._slots[name]
            whole = self._arguments[at]
            assert isinstance(whole, torch.Tensor) and 0 <= distance <= len(whole) - reach
            other._arguments[at] = whole[distance:]
        return other

    @functools.cached_property
    def nbytes(self) -> int:
        """About what a call moves, if each entry is read once however many points need it."""
        streams, groups = self._plan.reads + self._plan.writes, self._plan.groups
        met = (groups[streams[number].group] for number in self._box.leaders(self._plan))
        return self.points * sum(g.step * getattr(torch, g.dtype).itemsize for g in met)

    @property
    def points(self) -> int:
        return math.prod(self._box.shape)

    def has_slices(self, count: int) -> bool:
        """Say whether `slices` can cut the box into `count` of them."""
        planes, rows, _ = self._box.shape
        if FLAG in self._program.outputs or planes * rows % count:
            return False
        bound = (each for each in self._arguments if isinstance(each, torch.Tensor))
        return backend_for(next(bound)) == "cpu"

    def slices(self, first: int, last: int, count: int) -> Callable[..., None]:
        """Return the kernel for some of `count` equal slices of the box, in the order of memory.

        It takes what a call must give.
        """
        planes, rows, _ = self._box.shape
        part = range(first * planes * rows // count, last * planes * rows // count)

        def bound(**given: Argument) -> Callable[[], None]:
            arguments = self._with(given)
            self._run = self._run or _runner(self._program, self._plan, self._box, arguments)
            return self._run.on_rows(part, arguments)  # type: ignore[attr-defined]

        return (lambda **given: bound(**given)()) if self._needed else bound()

    def __call__(self, flags: torch.Tensor | None = None, /, **given: Argument) -> bool:
        """Write the outputs, and return whether the program's FLAG held at any point.

        Args:
            flags: On Triton the host does not wait if this is given, so the result is False.
                It is contiguous, with a byte for each point, which is set if that is flagged.
            given: The numbers, and contiguous tensors that stand for the whole storage of an
                array's views in this call. Names that the program does not use are ignored.
        """
        if 0 in self._box.shape:
            return False
        arguments = self._with(given)
        self._run = self._run or _runner(self._program, self._plan, self._box, arguments)
        return self._run(arguments, flags)

    def _with(self, given: Mapping[str, Argument]) -> list[Argument]:
        if not given.keys() >= self._needed:
            raise TypeError(f"the call must give {sorted(self._needed - given.keys())}")
        arguments: list[Argument] = self._arguments.copy()  # type: ignore[assignment]
        for name, value in given.items():
            if name not in self._slots:
                continue
            at, dtype, reach = self._slots[name]
            if dtype is None:
                value = float(value)
            elif not (
                isinstance(value, torch.Tensor)
                and value.dtype is dtype
                and value.numel() >= reach
                and value.is_contiguous()
            ):
                raise ValueError(f"{name!r} must be contiguous, with {reach} entries of {dtype}")
            arguments[at] = value
        return arguments


def _storage_of(name: str, views: Sequence[torch.Tensor]) -> torch.Tensor:
    first, *rest = views
    storage = first.untyped_storage()
    if any(view.untyped_storage() is not storage or view.dtype is not first.dtype for view in rest):
        raise ValueError(f"the views of {name!r} must lie in one storage, and have one dtype")
    return first.detach().as_strided((storage.nbytes() // first.itemsize,), (1,), 0)


def _runner(program: Program, plan: Plan, box: Box, arguments: Sequence[Argument]) -> Runner:
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise ValueError(f"the arrays of a box must be on one device, not on {devices}")
    like = tensors[0] if tensors else program.constants
    constants = program.constants.to(like.device, getattr(torch, plan.dtype))
    backend = backend_for(like)
    if backend == "torch":
        return stepwise(program, plan, box, constants)
    module = importlib.import_module(f"petsctorch.codegen.{backend}.boxwise")
    return module.runner(program, plan, box, constants)


def stepwise(program: Program, plan: Plan, box: Box, constants: torch.Tensor) -> Runner:
    """Return the runner in plain torch."""
    entries = plan.entries()

    @torch.no_grad()
    def run(arguments: Sequence[Argument], flags: torch.Tensor | None) -> bool:
        arrays = dict(zip(plan.arguments, arguments, strict=True))

        def view(name: str, place: int, move: str = "read") -> torch.Tensor:
            array = arrays[name]
            if not isinstance(array, torch.Tensor):
                return constants.new_full((1,), array)
            stream, group, position = entries[move, name, place]
            strides = *box.strides[group], plan.groups[group].step
            offset = array.storage_offset() + box.offsets[stream] + position
            shape = [n if stride else 1 for n, stride in zip(box.shape, strides, strict=True)]
            return array.as_strided(shape, strides, offset)

        is_flagged = False
        for name, place, value in program.results(view, constants):
            if name != FLAG:
                view(name, place, "write").copy_(value)
            elif flags is None or backend_for(value) != "triton":
                is_flagged = bool(value.any())
            else:
                flags.view(box.shape).masked_fill_(value != 0, 1)
        return is_flagged

    return run

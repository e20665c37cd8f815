"""Copy a matrix into an Operator: from compressed rows, or from a stencil's coefficients."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind
from petsctorch.kernels.multigrid._operator import Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import HERE, Space, in_planes, shape_of
from petsctorch.kernels.multigrid._protocol import REACH, SIDE, SPARSE, SparsePart


def read_rows(
    parts: Sequence[SparsePart], operator: Operator, *, sample: bool = False
) -> dict[Key | None, int]:
    """Add rows to an operator that is zero; or only those of one line, as a `sample`.

    Returns the nonzeros that its pattern lacks, each with the index of a point that has it. None
    stands for those beyond REACH.
    """
    pattern, n, (planes, rows, _) = (
        operator.pattern,
        operator.pattern.size,
        shape_of(operator.space.box),
    )
    if not all(operator.space.box):
        return {}
    middle = planes // 2 * rows + rows // 2
    lines = range(middle, middle + 1) if sample else range(planes * rows)
    table = torch.full((SIDE**3 * n * n + 1, 2), -1, device="cpu")
    keys = list(pattern.keys)
    places = [(pattern.link_planes.get(key, -1), pattern.sum_planes[key[1:]]) for key in keys]
    table[[_number_of(key, n) for key in keys]] = table.new_tensor(places)
    device = operator.space.device
    table, missed = table.to(device), table.new_zeros(len(table), device=device)
    for part in parts:
        part = SparsePart(*(None if each is None else each.to(device) for each in part))  # type: ignore[arg-type]
        SPARSE.pick(part.values, n).scatter(part, lines, table, operator, missed)
    missed = missed.cpu()
    return {_key_of(at, n): int(missed[at]) - 1 for at in missed.nonzero()[:, 0].tolist()}


def _number_of(key: Key, n: int) -> int:
    x, y, z = (steps + REACH for steps in key.offset)
    return (((z * SIDE + y) * SIDE + x) * n + key.row) * n + key.column


def _key_of(number: int, n: int) -> Key | None:
    at, pair = divmod(number, n * n)
    offset = tuple(at // SIDE**axis % SIDE - REACH for axis in range(3))
    return Key(offset, *divmod(pair, n)) if at < SIDE**3 else None


def _landing(key: Key, space: Space) -> Key | None:
    """Return a key within one period, or None if it leaves the grid from every point."""
    offset = tuple(s for s in map(space.landing, range(3), key.offset) if s is not None)
    return key._replace(offset=offset) if len(offset) == 3 else None


def stencil_pattern(entries: Mapping[Key, Tensor], size: int, space: Space) -> Pattern:
    return Pattern.of(size, filter(None, (_landing(key, space) for key in entries)))


def read_stencil(entries: Mapping[Key, Tensor], operator: Operator) -> None:
    """Copy entries that broadcast to the box, less those that reach beyond an open edge."""
    space, box = operator.space, operator.space.box
    if not all(box):
        return
    storages: dict[int, list[Tensor]] = defaultdict(list)
    masks: dict[tuple[int, int], Tensor] = {}
    terms = []
    for key, values in entries.items():
        if (landing := _landing(key, space)) is None:
            continue
        address = values.untyped_storage().data_ptr()
        storages[address].append(values)
        edges = [
            (a, steps) for a, steps in enumerate(key.offset) if steps and not space.periodic[a]
        ]
        for axis, steps in itertools.filterfalse(masks.__contains__, edges):
            reached = torch.arange(box[axis].start, box[axis].stop, device=space.device) + steps
            inside = (reached >= 0) & (reached < space.sizes[axis])
            masks[axis, steps] = inside.double().view(-1, *(1,) * axis)
        name, plane = f"given {list(storages).index(address)}", len(storages[address]) - 1
        terms.append((landing, name, plane, tuple(f"inside {edge}" for edge in edges)))
    sources = {f"given {at}": in_planes(views) for at, views in enumerate(storages.values())}
    sources |= {f"inside {edge}": in_planes([mask]) for edge, mask in masks.items()}
    bind(_copied_stencil, operator.pattern, tuple(terms), **sources, **operator.at(box))()


def _copied_stencil(
    read: Reader, pattern: Pattern, terms: tuple[tuple[Key, str, int, tuple[str, ...]], ...]
) -> Results:
    results: dict[tuple[str, int], list[Term]] = {
        ("sums", plane): [] for plane in pattern.sum_planes.values()
    }
    for key, name, plane, masks in terms:
        value = read(name, plane)
        for mask in masks:
            value = read(mask).where(value, 0.0)
        results["sums", pattern.sum_planes[key[1:]]].append(value)
        if key.offset != HERE:
            results.setdefault(("links", pattern.link_planes[key]), []).append(value)
    return {place: read.total(values) for place, values in results.items()}

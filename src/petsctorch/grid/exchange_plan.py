"""Who sends which box to whom, so that each rank sees the points around its own.

A rank's window is its box widened along each axis. Along one axis it falls into spans, each with
one owner; a message is a product of spans, one from each axis. Every rank knows the whole
layout, so planning takes no communication, and a plan is a few slices whatever the grid's size.

Widths and directions are in (x, y, z) order. Boxes index the window's array, in (z, y, x) order.
"""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from petsctorch.grid.layout import Layout

Box = tuple[slice, ...]
# The layers below and above a rank's own points along one axis.
Width = tuple[int, int]
# -1, 0 or 1 along each axis: a face, an edge or a corner of a rank's box.
Direction = tuple[int, ...]


class Span(NamedTuple):
    """A stretch of one rank's window along one axis, all of which one rank owns."""

    owner: int  # its place among the ranks along the axis
    source: int  # where it starts, counted from the owner's first point
    target: int  # the same from the first point of the window's rank; negative below it
    length: int
    side: int  # -1 below the own points, 0 for those, and 1 above them
    wraps: bool  # whether it lies beyond a periodic edge


class Message(NamedTuple):
    """A box of this rank's window, and the rank that it goes to or comes from."""

    rank: int
    box: Box
    wraps: bool


class Copy(NamedTuple):
    """What takes a message's place along a periodic axis that lies on one rank."""

    source: Box
    target: Box


def faces(dim: int, axes: Iterable[int] | None = None) -> list[Direction]:
    """Return the directions of a star stencil, or only those along some axes."""
    along = range(dim) if axes is None else axes
    return [tuple(side * (a == b) for b in range(dim)) for a in along for side in (-1, 1)]


def spans(layout: Layout, axis: int, width: Width, place: int | None = None) -> list[Span]:
    """Return, in order, the spans of this rank's window, or of the rank at `place` on the axis.

    They stop at an edge that is not periodic. A rank without points has none.
    """
    place = layout.place[axis] if place is None else place
    starts, size = layout.starts[axis], layout.sizes[axis]
    start, stop = starts[place], starts[place + 1]
    at, end = start - width[0], stop + width[1]
    if not layout.periodic[axis]:
        at, end = max(at, 0), min(end, size)
    found = []
    while at < end and start < stop:
        period, point = divmod(at, size)
        owner = bisect.bisect_right(starts, point) - 1
        length = min(starts[owner + 1] - point, end - at)
        side = (at >= stop) - (at < start)
        found.append(Span(owner, point - starts[owner], at - start, length, side, period != 0))
        at += length
    return found


class ExchangePlan:
    """The messages and copies that fill this rank's window. All ranks must plan alike.

    Forward, all `sends` and `receives` travel at once, and then the `copies` run in order: they
    carry what has arrived on into the corners, which saves messages. In reverse, the copies are
    added to their sources in the opposite order, and then each received box goes back and is added
    to the box that was sent. Two ranks list the messages between them in the same order, so one
    tag serves all. A width may reach past any number of ranks, and round a period more than once.

    Args:
        widths: For each axis. Ghosts past an edge that is not periodic are never written.
        directions: The faces, edges and corners to fill; by default all.
        trimmed: Leave the ghosts past such an edge out of the window.
        whole_layers: Along the axes that a message does not cross, it takes the ghosts too.
    """

    def __init__(
        self,
        layout: Layout,
        widths: Sequence[Width],
        directions: Collection[Direction] | None = None,
        *,
        trimmed: bool = False,
        whole_layers: bool = False,
    ) -> None:
        self._layout, self._directions = layout, directions
        axes = range(len(widths))
        self._spans = [spans(layout, axis, widths[axis]) for axis in axes]
        owned = layout.shape[::-1]
        self._reached = [_reached(along) for along in self._spans]
        margins = [
            (-low, high - n) if trimmed else width
            for (low, high), n, width in zip(self._reached, owned, widths, strict=True)
        ]
        self._origin = [below for below, _ in margins]
        self._extents = [n + sum(margin) for n, margin in zip(owned, margins, strict=True)]
        self.shape = tuple(self._extents[::-1])
        self.interior = self._box((0, n) for n in owned)

        corners = directions is None or any(sum(map(abs, d)) > 1 for d in directions)
        self._folded = [layout.wraps_onto_itself(axis) for axis in axes]
        # Ghosts that the copies will overwrite may travel too, which makes messages contiguous.
        self._whole = [whole_layers or (corners and folded) for folded in self._folded]
        self.receives: list[Message] = []
        self.sends: list[Message] = []
        if any(len(split) > 1 for split in layout.splits):
            wanted = [[(s.owner, s.target, s) for s in along] for along in self._spans]
            self.receives += self._messages(wanted)
            self.sends += self._messages([self._given(axis, widths[axis]) for axis in axes])
        self.copies = list(self._copies(corners)) if layout.points else []

    def keep_only_wraps(self) -> "ExchangePlan":
        """Drop the messages that cross no periodic edge, and return this plan."""
        self.sends = [message for message in self.sends if message.wraps]
        self.receives = [message for message in self.receives if message.wraps]
        return self

    def within_interior(self, box: Box) -> Box:
        """Return a box counted from the first owned point, not from the window's corner."""
        return tuple(
            slice(side.start - own.start, side.stop - own.start)
            for side, own in zip(box, self.interior, strict=True)
        )

    def _box(self, stretches: Iterable[tuple[int, int]]) -> Box:
        """Turn (start, stop) along x, y and z, counted from the first owned point, into a box."""
        sides = zip(self._origin, stretches, strict=True)
        return tuple(slice(origin + start, origin + stop) for origin, (start, stop) in sides)[::-1]

    def _given(self, axis: int, width: Width) -> list[tuple[int, int, Span]]:
        """Return the spans that this rank owns in the windows of the ranks along an axis."""
        # Those that reach this rank are those that it would reach with the widths swapped.
        takers = {span.owner for span in spans(self._layout, axis, (width[1], width[0]))}
        return [
            (taker, span.source, span)
            for taker in sorted(takers)
            for span in spans(self._layout, axis, width, taker)
            if span.owner == self._layout.place[axis]
        ]

    def _messages(self, along_axes: list[list[tuple[int, int, Span]]]) -> Iterator[Message]:
        """Combine each axis's (other rank's place, start on this rank, span) in every way."""
        crossing = [
            [entry for entry in along if not (folded and entry[2].side)]
            for along, folded in zip(along_axes, self._folded, strict=True)
        ]
        for entries in itertools.product(*crossing):
            places, starts, parts = zip(*entries, strict=True)
            if self._fills(tuple(span.side for span in parts)):
                box = self._box(
                    (-origin, extent - origin)
                    if whole and not span.side
                    else (at, at + span.length)
                    for at, span, whole, origin, extent in zip(
                        starts, parts, self._whole, self._origin, self._extents, strict=True
                    )
                )
                yield Message(self._layout.rank_at(places), box, any(s.wraps for s in parts))

    def _fills(self, direction: Direction) -> bool:
        return any(direction) and (self._directions is None or direction in self._directions)

    def _copies(self, corners: bool) -> Iterator[Copy]:
        filled = [
            reached if corners and not folded else (0, n)
            for reached, folded, n in zip(
                self._reached, self._folded, self._layout.shape[::-1], strict=True
            )
        ]
        # The axis with the shortest runs goes first, while the slabs are still smallest.
        for axis, along in enumerate(self._spans):
            for span in along if self._folded[axis] else ():
                if self._fills(tuple(span.side * (a == axis) for a in range(len(filled)))):
                    source, target = (
                        self._box([*filled[:axis], (at, at + span.length), *filled[axis + 1 :]])
                        for at in (span.source, span.target)
                    )
                    yield Copy(source, target)
            if corners:
                filled[axis] = self._reached[axis]


def extents(box: Box) -> tuple[int, ...]:
    """Return a box's shape."""
    return tuple(side.stop - side.start for side in box)


def _reached(along: list[Span]) -> tuple[int, int]:
    return (along[0].target, along[-1].target + along[-1].length) if along else (0, 0)

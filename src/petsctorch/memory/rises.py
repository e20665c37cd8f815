"""Match each fall of the allocated bytes with the rises that it undoes, and see which rises stay.

malloc does not say whose memory was freed. But Python says which variables have just gone, and a
fall is as a rule the size of its rise.
"""

from collections import defaultdict
from dataclasses import dataclass

from petsctorch.memory.places import Place

Origin = tuple[Place, str | None]  # A line, and the phase in which it ran.

_CANDIDATES = 64


@dataclass(eq=False, slots=True)
class Rise:
    """It holds no new float or tuple: Python would take it from a spare list, which the user's
    next line would then be seen to fill."""

    origin: Origin
    nbytes: int
    nanoseconds: int


class Rises:
    """The rises that no fall has undone, oldest first."""

    def __init__(self) -> None:
        self._standing: dict[Rise, None] = {}
        self._origins: dict[Origin, Origin] = {}

    def add(self, origin: Origin, nbytes: int, nanoseconds: int) -> Rise:
        rise = Rise(self._origins.setdefault(origin, origin), nbytes, nanoseconds)
        self._standing[rise] = None
        return rise

    def undo(self, nbytes: int, *likely: list[Rise]) -> None:
        """Take `nbytes` from each list of likely rises in turn, and then from the latest rises."""
        for rises in likely:
            nbytes = self._take(nbytes, [rise for rise in rises[::-1] if rise.nbytes][:_CANDIDATES])
        while nbytes and self._standing:
            latest = zip(range(_CANDIDATES), reversed(self._standing), strict=False)
            nbytes = self._take(nbytes, [rise for _, rise in latest])

    def _take(self, nbytes: int, candidates: list[Rise]) -> int:
        while nbytes and candidates:
            # Sizes within 2% are alike, and the first of them is taken.
            nearest = min(candidates, key=lambda rise: abs(rise.nbytes - nbytes) * 50 // nbytes)
            candidates.remove(nearest)
            taken = min(nbytes, nearest.nbytes)
            nearest.nbytes -= taken
            nbytes -= taken
            if not nearest.nbytes:
                self._standing.pop(nearest, None)
        return nbytes

    def kept(self, before: float) -> dict[Origin, int]:
        """Return the bytes that stand from before that second, of the origins that keep adding.

        Younger rises may be temporaries, and a single one is a variable's first value.
        """
        by_origin = defaultdict(list)
        for rise in self._standing:
            by_origin[rise.origin].append(rise)
        sizes = {}
        for origin, rises in by_origin.items():
            if len(rises) > 1:
                # No rise counts for more than the next largest, which may be a mere remainder.
                most = sorted(rise.nbytes for rise in rises)[-2]
                sizes[origin] = sum(
                    min(r.nbytes, most) for r in rises if r.nanoseconds < 1e9 * before
                )
        return {origin: nbytes for origin, nbytes in sizes.items() if nbytes}

"""Cut a box into tiles for the CPU's kernel, and share them among threads."""

import math
import struct
from collections.abc import Mapping, Sequence

import torch

from petsctorch.claw.riemann.calling import Data
from petsctorch.claw.sweeps.rings import LANES, Layout
from petsctorch.claw.sweeps.rows import over_tiles
from petsctorch.claw.sweeps.slabs import Array
from petsctorch.claw.sweeps.stages import Schedule
from petsctorch.claw.sweeps.stencil import RESULT, Offset
from petsctorch.codegen.cpu.threads import run_split, shares_for

# Each slab starts its stages again, a few layers early. Its copy of q should stay in the cache.
_CELLS_IN_A_SLAB, _THINNEST = 1 << 15, 24


class Fused:
    """A `Runner`, for arrays with these counts of entries in a cell."""

    def __init__(self, schedule: Schedule, num_dim: int, sizes: Mapping[str, int]) -> None:
        self.reach, self._in_place, self._num_dim = schedule.reach, schedule.in_place, num_dim
        self._layout = Layout(schedule)
        self._names = [*(name for name, _ in schedule.sources), RESULT]
        self._kernel = over_tiles(schedule, tuple(sizes[name] for name in self._names))
        self._constants = torch.cat([stage.program.constants for stage in schedule.stages])
        self._work = sum(len(stage.program.steps) for stage in schedule.stages)
        self._tiles: dict[tuple[Offset, int], Offset] = {}

    def _tile(self, extent: Offset) -> Offset:
        """Return the size of tiles that fit the rings, and of which each thread can get as many."""
        threads = shares_for(math.prod(extent) * self._work)
        if (extent, threads) not in self._tiles:
            halo = self.reach.widths()
            cuts = [
                -(-n // min(n, most)) for n, most in zip(extent, self._layout.most, strict=True)
            ]
            if math.prod(cuts) % threads:
                free = [a for a in range(3) if not halo[a] and extent[a] >= LANES * threads]
                axis = max(free, default=self._num_dim - 1)
                cuts[axis] += -cuts[axis] % threads
            x, y, z = (-(-n // parts) for n, parts in zip(extent, cuts, strict=True))
            self._tiles[extent, threads] = x + -(x + halo[0]) % LANES, y, z
        return self._tiles[extent, threads]

    def layers(self, extent: Offset) -> int | None:
        # A tile has copied each row before it writes it, but its neighbours may not have.
        sizes = zip(self.reach.widths(), self._tile(extent), extent, strict=True)
        if not (self._in_place and any(halo and tile < whole for halo, tile, whole in sizes)):
            return None
        layer = math.prod(extent[: self._num_dim - 1])
        return max(_CELLS_IN_A_SLAB // layer, _THINNEST) * torch.get_num_threads()

    def __call__(
        self, arrays: Mapping[str, Array], extent: Offset, numbers: Sequence[float], data: Data
    ) -> torch.Tensor:
        tile, arguments = self._tile(extent), [self._constants.data_ptr(), *numbers]
        for entries, start, strides in map(arrays.__getitem__, self._names):
            arguments += entries.data_ptr() + 8 * start, *strides[1:]
        peaks = []

        def run_share(first: int, last: int) -> None:
            peaks.append(self._kernel(first, last, *extent, *tile, *arguments))

        count = math.prod(-(-whole // size) for whole, size in zip(extent, tile, strict=True))
        run_split(run_share, count, math.prod(extent) * self._work)
        # Reals that are not negative are in the order of their bits.
        return self._constants.new_full((), *struct.unpack("d", struct.pack("q", max(peaks))))

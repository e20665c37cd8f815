"""The packed blocks, inverses or factors of a block-diagonal matrix, filled a chunk at a time."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from petsctorch.kernels.block_diagonal._protocol import TILES
from petsctorch.kernels.block_diagonal._tiles import Form, Tiles, below_diagonal, lanes_for
from petsctorch.kernels.block_layout import Group, Reader, compact
from petsctorch.kernels.dense import lu_factor_ex
from petsctorch.kernels.interleaving import deinterleave, interleave
from petsctorch.kernels.narrow import (
    fixed_point_scale,
    narrowest_safe,
    storage_dtypes,
    write_narrow,
)

FACTORS = ("inverse", "lu", "cholesky")
_FORMS: dict[str | None, Form] = {"lu": "lu", "cholesky": "cholesky"}
_STRETCH_ROWS = 1 << 18

_Step = tuple[Callable[[Tiles, Tensor, Tensor, bool], None], Tiles]


def fault_of(factor: str | None) -> str:
    """Say what is wrong with a block that cannot be factored this way."""
    return f"{'not positive definite' if factor == 'cholesky' else 'singular'} or not finite"


class PackedBlocks:
    """Holds the blocks themselves if `factor` is None, and otherwise only their factors."""

    def __init__(
        self, groups: Sequence[Group], factor: str | None, precision: str, like: Tensor
    ) -> None:
        if factor is not None and factor not in FACTORS:
            raise ValueError(f"factor must be one of {', '.join(FACTORS)}; got {factor!r}")
        storage_dtypes(precision, like.dtype)
        self._groups = [
            _PackedGroup(group, factor, precision, like)
            for group in groups
            if group.blocks and group.size
        ]
        self._schedule: list[_Step] = []

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self._groups)

    def blocks_by_storage(self) -> Counter[torch.dtype]:
        """Count the blocks held in each format."""
        counts: Counter[torch.dtype] = Counter()
        for group in self._groups:
            for pool in group.pools.values():
                counts[pool.values.dtype] += pool.count
        return counts

    def fill(self, read: Reader) -> list[int]:
        """Take new values, in the same storage unless formats change. Return the failed blocks."""
        self._schedule = []
        with torch.no_grad():
            failed = sorted(number for group in self._groups for number in group.fill(read))
        self._schedule = self._scheduled()
        return failed

    def read(self, group: Group, first: int, last: int) -> Tensor:
        """Be the Reader of blocks that are held unfactored."""
        tiles = next(g.pools[0] for g in self._groups if g.pools[0].size == group.size)
        skipped = first % tiles.lanes
        values = tiles.section(first // tiles.lanes, skipped + last - first).values
        entries = deinterleave(values, skipped + last - first)[skipped:]
        return entries.unflatten(1, (group.size, group.size))

    def apply(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        """Multiply by the blocks, or solve with the factors. Shapes are not checked."""
        for apply, tiles in self._schedule:
            apply(tiles, x, out, transpose)

    def _scheduled(self) -> list[_Step]:
        """Order the work. Blocks of different sizes share cache lines of the vectors, so on a CPU
        each group takes its turn on one stretch of rows before any goes on to the next."""
        pools: list[_Step] = [
            (group.apply, pool) for group in self._groups for pool in group.pools.values()
        ]
        rows = sum(pool.count * pool.size for _, pool in pools)
        stretches = rows // (_STRETCH_ROWS * torch.get_num_threads())
        if len(self._groups) < 2 or stretches < 2 or not pools[0][1].values.is_cpu:
            return pools
        schedule = []
        for stretch, (apply, pool) in itertools.product(range(stretches), pools):
            first, last = (len(pool.values) * end // stretches for end in (stretch, stretch + 1))
            if first < last:
                count = min(last * pool.lanes, pool.count) - first * pool.lanes
                schedule.append((apply, pool.section(first, count)))
        return schedule


class _PackedGroup:
    """Blocks of one size, in a pool of tiles for each storage format in use."""

    def __init__(self, group: Group, factor: str | None, precision: str, like: Tensor) -> None:
        self._group, self._factor, self._precision = group, factor, precision
        self._dtype, self._device = like.dtype, like.device
        self._form = _FORMS.get(factor, "product")
        self._lanes = lanes_for(group.size, group.blocks)
        self._stored = storage_dtypes(precision, like.dtype)
        # For a block of one entry, a scale would take more room than 16 bits save.
        self._narrowest = int(group.size == 1 and self._stored[0] == torch.int16)
        kernels = TILES.pick(like, group.size)
        self.apply, self._pack = kernels.apply, kernels.pack
        self._factor_into, self._measure = kernels.factor, kernels.measure
        # Chunks stay in the cache between steps on a CPU, and keep a GPU busy.
        chunk_bytes = torch.get_num_threads() << 21 if like.is_cpu else 1 << 27
        tile_bytes = self._lanes * group.size**2 * like.element_size()
        self._chunk = max(1, chunk_bytes // tile_bytes) * self._lanes
        self.pools: dict[int, Tiles] = {}
        tiles = -(-group.blocks // self._lanes)
        self._allocate(torch.full((tiles,), self._narrowest, dtype=torch.uint8, device="cpu"))

    @property
    def nbytes(self) -> int:
        formats = 0 if self._formats is None else self._formats.nbytes
        return formats + sum(pool.nbytes for pool in self.pools.values())

    def _empty(self, form: Form, count: int, stored: torch.dtype) -> Tiles:
        return Tiles.empty(form, self._group.size, count, self._lanes, stored, self._device)

    def _allocate(self, formats: Tensor) -> None:
        """Make the pools for tiles whose formats are these indices into the stored dtypes."""
        used = formats.bincount().nonzero().flatten().tolist()
        self._formats = formats if len(used) > 1 else None
        self.pools = {}
        for index in used:
            members = formats == index
            padding = -self._group.blocks % self._lanes if members[-1] else 0
            count = int(members.sum()) * self._lanes - padding
            pool = self.pools[index] = self._empty(self._form, count, self._stored[index])
            if len(used) > 1 or self._group.starts is not None:
                starts = interleave(self._group.first_rows(), self._lanes)[members]
                pool.starts = compact(starts, self._device)

    def _chunks(self, read: Reader) -> Iterator[tuple[int, Tensor]]:
        for first in range(0, self._group.blocks, self._chunk):
            blocks = read(self._group, first, min(first + self._chunk, self._group.blocks))
            yield first // self._lanes, blocks.resolve_conj().resolve_neg().contiguous()

    def fill(self, read: Reader) -> list[int]:
        if self._factor is None:
            for tile, blocks in self._chunks(read):
                self._pack(blocks, self.pools[0].section(tile, len(blocks)))
            return []
        if len(self._stored) == 1:
            failed = [
                self._factor_into(blocks, self.pools[0].section(tile, len(blocks)))
                for tile, blocks in self._chunks(read)
            ]
        else:
            # Guessing the last formats, and factoring again if wrong, needs no full-size copy.
            failed, wanted = self._fill_narrow(read)
            held = next(iter(self.pools)) if self._formats is None else self._formats
            if (wanted != held).any() and not torch.cat(failed).any():
                self._allocate(wanted)
                self._fill_narrow(read)
        mask = torch.cat(failed)
        if not mask.view(torch.uint8).max():  # Many times faster than any().
            return []
        return self._group.numbers_of(mask.nonzero().flatten()).tolist()

    def _fill_narrow(self, read: Reader) -> tuple[list[Tensor], Tensor]:
        """Round factors into the pools. Return the failures, and the format each tile needs."""
        size, longest = self._group.size, min(self._chunk, self._group.blocks)
        factor_space = self._empty(self._form, longest, self._dtype)
        square_space = self._empty("product", longest, self._dtype)
        failed, wanted = [], []
        filled = dict.fromkeys(self.pools, 0)
        for tile, blocks in self._chunks(read):
            factors, square = (s.section(0, len(blocks)) for s in (factor_space, square_space))
            failed.append(self._factor_into(blocks, factors))
            self._pack(blocks, square)
            block_peak, block_norm = self._magnitudes(square)
            # If each stored entry is off by u * peak, the stored matrix is off by at most
            # size * u * peak in the 2-norm, which the other matrix's norm makes a relative error.
            if self._form == "product":
                peak = self._magnitudes(factors)[0]
                condition = size * peak * block_norm
            else:
                self._factor_into(blocks, square)
                condition = 2 * size * block_peak * self._magnitudes(square)[1]
                peak = self._peaks(factors)
            wanted.append(self._formats_for(peak, condition))
            # Fixed point, which comes last, may change the factors.
            for index, pool in sorted(self.pools.items(), reverse=True):
                if self._form == "lu" and pool.scales is not None:
                    peak = self._bound_multipliers(blocks, factors, peak)
                members: slice | Tensor = slice(None)
                if self._formats is not None:
                    members = (self._formats[tile : tile + len(peak)] == index).nonzero()[:, 0]
                values = factors.values[members]
                target = pool.section(filled[index], len(values) * self._lanes)
                filled[index] += len(values)
                if target.scales is not None:
                    target.scales.copy_(fixed_point_scale(peak[members]))
                if target.pivots is not None and factors.pivots is not None:
                    target.pivots.copy_(factors.pivots[members])
                write_narrow(target.values, values, target.steps())
        return failed, torch.cat(wanted)

    def _peaks(self, factors: Tiles) -> Tensor:
        """Return the largest magnitude in each Cholesky factor, or in each U."""
        magnitudes = factors.values.abs()
        if self._form == "lu":
            magnitudes.masked_fill_(below_diagonal(factors.size, self._device), 0)
        return magnitudes.amax(1)

    def _bound_multipliers(self, blocks: Tensor, factors: Tiles, peak: Tensor) -> Tensor:
        """Make |L| at most 1, as fixed point needs, and return the new peaks."""
        lower = factors.values * below_diagonal(factors.size, self._device)
        if lower.abs_().max() <= 1:
            return peak
        factors.store_lu(*lu_factor_ex(blocks)[:2])
        return self._peaks(factors)

    def _formats_for(self, peak: Tensor, condition: Tensor) -> Tensor:
        """Return the narrowest format that suits all the blocks of each tile."""
        choose = functools.partial(narrowest_safe, self._precision, self._dtype)
        if choose(torch.stack(peak.aminmax()), condition.max()).any():
            return choose(peak, condition).amax(1).clamp_(min=self._narrowest).cpu()
        return torch.full((len(peak),), self._narrowest, dtype=torch.uint8, device="cpu")

    def _magnitudes(self, tiles: Tiles) -> tuple[Tensor, Tensor]:
        return self._measure(tiles.values.unflatten(1, (tiles.size, tiles.size)))

"""The low-rank block-diagonal operator."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from petsctorch.kernels.block_layout import (
    check_values,
    checked_sizes,
    offsets_of,
    raise_for_numbers,
)
from petsctorch.kernels.errors import SingularBlockError, raise_for_failed
from petsctorch.kernels.low_rank._compression import check_limits, truncated
from petsctorch.kernels.low_rank._packed import FAULT, PackedLowRank
from petsctorch.kernels.low_rank._tiles import Piece
from petsctorch.kernels.operator import Operator
from petsctorch.runtime.gradients import warn_of_no_gradient

Factor = Tensor | Sequence[Tensor]
_COMPRESSED_AT_ONCE = 1 << 20  # entries


class LowRankBlockDiagonal(Operator):
    """A block-diagonal matrix of blocks D + U S Vᵀ, never formed. It copies its arguments.

    u, v: (..., n, r). s: (..., r) for a diagonal S, or (..., r, r). V is never conjugated.
        For mixed sizes and ranks, each may instead be a sequence with one tensor per block.
    diagonal: D, as a number or as a tensor shaped like a vector. `solve` needs it, without zeros.
    ranks: with stacked factors, how many leading columns each block uses. The rest is not stored.
    precision: how U and V are stored: "full", "single", "half" or "adaptive".

    Raises SingularBlockError, with the blocks' indices, if there is a diagonal and any block
    cannot be solved.
    """

    def __init__(
        self,
        u: Factor,
        s: Factor,
        v: Factor,
        *,
        diagonal: Tensor | complex | None = None,
        ranks: Sequence[int] | Tensor | None = None,
        precision: str = "full",
    ) -> None:
        first = _flattened(u, s, v)[0]
        self._sizes = None if isinstance(u, Tensor) else [len(block) for block in u]
        shape = first.shape[:-1] if self._sizes is None else (sum(self._sizes),)
        super().__init__(shape, first.dtype, first.device)
        self._packed = PackedLowRank(precision, first)
        self.update(u, s, v, diagonal=diagonal, ranks=ranks)

    @classmethod
    def from_dense(
        cls,
        blocks: Tensor,
        *,
        tolerance: float | None = None,
        rank: int | None = None,
        diagonal: Tensor | complex | None = None,
        precision: str = "full",
    ) -> "LowRankBlockDiagonal":
        """Compress (..., n, n) blocks, then add `diagonal`. No gradient reaches the blocks.

        Each keeps the singular values above `tolerance` times its largest, and at most `rank`.
        The default tolerance drops only rounding errors.
        """
        check_values("blocks", [blocks])
        check_limits(rank, tolerance)
        if blocks.ndim < 2 or blocks.shape[-1] != blocks.shape[-2]:
            raise ValueError(f"blocks must have shape (..., n, n); got {tuple(blocks.shape)}")
        batch, size = blocks.shape[:-2], blocks.shape[-1]
        if tolerance is None:
            tolerance = size * torch.finfo(blocks.dtype).eps
        warn_of_no_gradient("from_dense", {"blocks": blocks}, "build it from its factors")
        stack = blocks.detach().reshape(math.prod(batch), size, size)
        chunks = stack.split(max(1, _COMPRESSED_AT_ONCE // max(1, size**2)))
        finite = torch.cat([chunk.isfinite().flatten(1).all(1) for chunk in chunks])
        raise_for_failed(~finite.view(batch), "not finite")
        parts = [truncated(chunk, rank, tolerance) for chunk in chunks]
        width = max(part.s.shape[1] for part in parts)
        u, s, v = (
            torch.cat([pad(factor, (0, width - factor.shape[-1])) for factor in factors])
            for factors in zip(*(part[:3] for part in parts), strict=True)
        )
        u, s, v = (factor.reshape(*batch, *factor.shape[1:]) for factor in (u, s, v))
        ranks = torch.cat([part.ranks for part in parts])
        return cls(u, s, v, diagonal=diagonal, ranks=ranks, precision=precision)

    @property
    def nbytes(self) -> int:
        """The bytes of the packed factors and their indices."""
        return self._packed.nbytes

    @property
    def ranks(self) -> Tensor:
        """Each block's rank: int64 on the CPU, in the shape of the batch."""
        shape = self._vector_shape[:-1] if self._sizes is None else (len(self._sizes),)
        ranks = torch.zeros(shape, dtype=torch.int64, device="cpu")
        for (_, rank, _), pool in self._packed.pools.items():
            ranks.view(-1)[pool.numbers] = rank
        return ranks

    def update(
        self,
        u: Factor,
        s: Factor,
        v: Factor,
        *,
        diagonal: Tensor | complex | None = None,
        ranks: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Replace all values, given as to the constructor. Storage is reused unless ranks change.

        After a SingularBlockError, `solve` refuses to run until an update succeeds.
        """
        values = _flattened(u, s, v)
        sizes = None if isinstance(u, Tensor) else [len(block) for block in u]
        shape = tuple(values[0].shape[:-1]) if sizes is None else (sum(sizes),)
        held = (self._vector_shape, self.dtype, self.device)
        if (given := (shape, values[0].dtype, values[0].device)) != held or sizes != self._sizes:
            raise ValueError(f"update needs blocks of the same sizes, for {held}; got {given}")
        if diagonal is not None:
            values.append(self._as_vector(diagonal))
        self._ranks = None if ranks is None else self._checked_ranks(ranks, values[0])
        self._has_diagonal, self._factored = diagonal is not None, False
        self._track(*values)
        if failed := self._packed.fill(self._pieces([value.detach() for value in values])):
            raise_for_numbers(failed, self.ranks.shape, FAULT)
        self._factored = True

    def _as_vector(self, diagonal: Tensor | complex) -> Tensor:
        if isinstance(diagonal, Number):
            diagonal = torch.tensor(diagonal, dtype=self.dtype, device=self.device)
        check_values(
            "the factors and diagonal",
            [torch.empty(0, dtype=self.dtype, device=self.device), diagonal],
        )
        assert isinstance(diagonal, Tensor)
        shape = self._vector_shape
        if diagonal.shape not in ((), shape[-1:], shape, (self._rows,)):
            raise ValueError(f"diagonal must have shape {shape}; got {tuple(diagonal.shape)}")
        return diagonal if diagonal.shape == (self._rows,) else diagonal.expand(shape).reshape(-1)

    def _checked_ranks(self, ranks: Sequence[int] | Tensor, u: Tensor) -> Tensor:
        if self._sizes is not None:
            raise ValueError("ranks goes with stacked factors; in a sequence, the shapes give them")
        flat = checked_sizes(ranks.reshape(-1) if isinstance(ranks, Tensor) else ranks, "ranks", 0)
        if len(flat) != math.prod(u.shape[:-2]) or (flat > u.shape[-1]).any():
            raise ValueError(
                f"u of shape {tuple(u.shape)} needs a rank of at most {u.shape[-1]} for each "
                f"block; got {len(flat)} ranks, up to {max(flat.tolist(), default=0)}"
            )
        return flat

    def _pieces(self, values: Sequence[Tensor]) -> Iterator[Piece]:
        diagonal = values[-1] if self._has_diagonal else None
        if self._sizes is None:
            count, size = math.prod(self._vector_shape[:-1]), self._vector_shape[-1]
            u, core, v = (t.reshape(count, *t.shape[-2:]) for t in _with_square_core(*values[:3]))
            numbers = torch.arange(count)
            own = None if diagonal is None else diagonal.reshape(count, size)
            whole = Piece(numbers, numbers * size, u, core, v, own)
            yield from [whole] if self._ranks is None else whole.by_rank(self._ranks)
            return
        alike = defaultdict(list)
        for number in range(len(self._sizes)):
            alike[values[3 * number].shape, values[3 * number + 1].ndim].append(number)
        starts = offsets_of(torch.tensor(self._sizes))
        for members in alike.values():
            stacks = (torch.stack([values[3 * k + part] for k in members]) for part in range(3))
            u, core, v = _with_square_core(*stacks)
            rows = starts[members, None] + torch.arange(u.shape[1])
            own = None if diagonal is None else diagonal[rows]
            yield Piece(torch.tensor(members), starts[members], u, core, v, own)

    def _multiply(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        self._packed.apply(x, out, False, transpose)

    def _require_solvable(self) -> None:
        if not self._has_diagonal:
            raise RuntimeError("this LowRankBlockDiagonal cannot solve: it has no diagonal")
        if not self._factored:
            raise RuntimeError("this LowRankBlockDiagonal cannot solve: its last update failed")

    def _solve(self, b: Tensor, out: Tensor, transpose: bool) -> None:
        self._require_solvable()
        self._packed.apply(b, out, True, transpose)

    def _write_diagonal(self, out: Tensor) -> None:
        for pool in self._packed.pools.values():
            piece = pool.unpacked()
            entries = (piece.u @ piece.core * piece.v).sum(2)
            out[piece.rows()] = entries if piece.diagonal is None else entries + piece.diagonal

    def _plain_multiply(self, values: Sequence[Tensor], x: Tensor, transpose: bool) -> Tensor:
        result = values[-1][:, None] * x if self._has_diagonal else torch.zeros_like(x)
        for piece in self._pieces(values):
            u, core, v, rows = piece.u, piece.core, piece.v, piece.rows()
            if transpose:
                u, core, v = v, core.mT, u
            result = result.index_put((rows,), u @ (core @ (v.mT @ x[rows])), accumulate=True)
        return result


def solving_factors(
    operator: LowRankBlockDiagonal, precision: str, like: Tensor
) -> tuple[PackedLowRank, bool]:
    """Return an operator's factors on the device of `like`, and whether they share its memory.

    Raises SingularBlockError, which lists no blocks if the operator's last update failed.
    """
    if not operator._has_diagonal:
        raise ValueError("LowRank needs a LowRankBlockDiagonal that has a diagonal")
    if not operator._factored:
        raise SingularBlockError([], FAULT)
    if precision == "full" and operator.device == like.device:
        return operator._packed, True
    factors = PackedLowRank(precision, like)
    pieces = (pool.unpacked().to(like.device) for pool in operator._packed.pools.values())
    if failed := factors.fill(pieces):
        raise SingularBlockError(failed, FAULT)
    return factors, False


def _with_square_core(u: Tensor, s: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return u, s.diag_embed() if s.ndim < u.ndim else s, v


def _flattened(u: Any, s: Any, v: Any) -> list[Tensor]:
    """Check the factors, and return u, s and v of the stack, or of each block in turn."""
    stacked = not isinstance(u, list | tuple)
    if not stacked and not 0 < len(u) == len(s) == len(v):
        raise ValueError(f"u, s and v need one tensor per block; got {len(u)}, {len(s)}, {len(v)}")
    triples = [(u, s, v)] if stacked else list(zip(u, s, v, strict=True))
    values = []
    for number, (left, middle, right) in enumerate(triples):
        check_values("u and v", [triples[0][0], left, right])
        if isinstance(middle, Tensor) and middle.dtype == left.dtype.to_real():
            middle = middle.to(left.dtype)  # Singular values are real.
        check_values("u and s", [left, middle])
        batch, rank = left.shape[:-2], left.shape[-1:]
        if (
            (left.ndim < 2 if stacked else left.ndim != 2)
            or right.shape != left.shape
            or middle.shape not in (batch + rank, batch + rank + rank)
        ):
            raise ValueError(
                "u and v must be (..., n, r), and s (..., r) or (..., r, r); got "
                f"{tuple(left.shape)}, {tuple(right.shape)} and {tuple(middle.shape)}"
                + ("" if stacked else f" for block {number}")
            )
        values += [left, middle, right]
    return values

"""The packed layout that operators share.

A tile interleaves `lanes` neighbouring blocks: entry e of block b is at `[b // lanes, e,
b % lanes]`. One SIMD vector, or one coalesced read on a GPU, then holds the same entry of several
blocks, whatever their size. Large blocks have one lane, which is plain row-major order. A last,
partial tile repeats its last block.
"""

import torch
from torch import Tensor

LANES = 8


def interleave(per_block: Tensor, lanes: int) -> Tensor:
    """Turn (count, ...) into (tiles, ..., lanes), repeating the last block as padding."""
    padding = -len(per_block) % lanes
    if padding:
        per_block = torch.cat([per_block, per_block[-1:].expand(padding, *per_block.shape[1:])])
    return per_block.unflatten(0, (-1, lanes)).movedim(1, -1)


def deinterleave(tiled: Tensor, count: int) -> Tensor:
    """Turn (tiles, ..., lanes) into (count, ...)."""
    return tiled.movedim(-1, 1).flatten(0, 1)[:count]

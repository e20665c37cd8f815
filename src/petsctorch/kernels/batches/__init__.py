"""Map any function of tensors over stacks that are larger than memory."""

from petsctorch.kernels.batches._map_batches import map_batches

__all__ = ["map_batches"]

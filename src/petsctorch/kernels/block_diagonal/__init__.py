"""Block-diagonal matrices, packed in tiles."""

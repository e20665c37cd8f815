"""Frames on disk, one file per format. Rank 0 reads and writes them, a slab at a time."""

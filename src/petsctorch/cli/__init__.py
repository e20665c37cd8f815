"""The `petsctorch` program: one file per command, and no numerics."""

"""Batched functions on dense blocks: factors, solves, inverses and products."""

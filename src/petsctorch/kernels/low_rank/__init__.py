"""Blocks that are a diagonal plus a matrix of low rank."""

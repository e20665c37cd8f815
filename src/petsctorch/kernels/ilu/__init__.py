"""Incomplete block factors and their triangular sweeps."""

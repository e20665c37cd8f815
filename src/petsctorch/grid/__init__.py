"""Grids, Fields, ghost exchange and the DMDA pool."""

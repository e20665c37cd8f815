"""Reaction-diffusion on PETSc's TS, stiff cells and the built-in cases."""

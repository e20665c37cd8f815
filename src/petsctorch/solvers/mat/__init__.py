"""PETSc matrix types."""

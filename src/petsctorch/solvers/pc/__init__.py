"""PETSc preconditioners."""

"""PETSc PC and Mat types, one per file."""

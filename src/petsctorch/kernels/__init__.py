"""Batched algebra on torch tensors. Needs neither PETSc nor MPI."""

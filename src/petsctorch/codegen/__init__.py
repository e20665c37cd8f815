"""From functions to machine code, for the CPU and for CUDA. Needs neither PETSc nor MPI."""

import sys

import pytest


@pytest.fixture(autouse=True)
def mpi_stays_uninitialised():
    yield
    started = {"mpi4py.MPI", "petsc4py.PETSc"} & set(sys.modules)
    assert not started, f"the plain tier imported {started}; move the test to tests/collective"

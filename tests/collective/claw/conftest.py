import contextlib
import tempfile

import pytest
from mpi4py import MPI
from petsc4py import PETSc

# Importing PyClaw starts a log file in the working folder.
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    import petsctorch.claw  # noqa: F401


@pytest.fixture
def split_along():
    """Return a function that makes later domains split along one axis only."""

    def choose(axis):
        for number, name in enumerate("xyz"):
            PETSc.Options()[f"da_processors_{name}"] = MPI.COMM_WORLD.size if number == axis else 1

    return choose

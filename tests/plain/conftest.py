import gc
import sys

import pytest

# Beside a busy process, a rank that waits by yielding loses a time slice for each message. One
# that naps is back at once. The settings of Open MPI, then of MPICH:
NAPPING_RANKS = {
    "OMPI_MCA_threads_pthreads_yield_strategy": "nanosleep",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "MPIR_CVAR_POLLS_BEFORE_YIELD": "10",
}
# Files with slow tests start first, so that neither worker is left with one at the end.
SLOW_FIRST = ("plain/triton/", "plain/cli/", "plain/claw/", "plain/test_", "plain/memory/")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [part not in item.nodeid for part in SLOW_FIRST])
    gc.freeze()  # Collections then pass over what was imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unlike a fixture, this also covers the fixtures of a module."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("alone"):
            for name, value in NAPPING_RANKS.items():
                patch.setenv(name, value)
        return (yield)


@pytest.fixture(autouse=True)
def mpi_stays_uninitialised():
    yield
    started = {"mpi4py.MPI", "petsc4py.PETSc"} & set(sys.modules)
    assert not started, f"the plain tier imported {started}; move the test to tests/collective"

import gc
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.runtime import tested_petsc

WORLD = MPI.COMM_WORLD


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if WORLD.rank and reporter:
        reporter._tw.write = lambda *text, **markup: None


def pytest_collection_modifyitems(items):
    cases = Counter()

    def is_wanted(item):
        counts = {1, 2, 3, WORLD.size}
        for mark in item.iter_markers("on_ranks"):
            counts &= set(mark.args)
        if item.get_closest_marker("two_or_three"):
            test = item.originalname
            cases[test] += 1
            # The name's length shares out the tests that have only one case.
            counts.discard(3 - (cases[test] + len(test)) % 2)
        if not counts:
            raise pytest.UsageError(f"the marks of {item.nodeid} leave it no number of ranks")
        return WORLD.size in counts

    items[:] = filter(is_wanted, items)
    gc.freeze()  # Collections then pass over what was imported.


def pytest_runtest_logreport(report):
    # The other ranks may be waiting for this one in a collective call.
    if report.failed and WORLD.size > 1:
        text = f"\nFAILED on rank {WORLD.rank}: {report.nodeid}\n{report.longreprtext}"
        print(text, report.capstdout, report.capstderr, file=sys.__stderr__, flush=True)
        WORLD.Abort(1)


@pytest.fixture(autouse=True, scope="module")
def collections_stay_quick():
    """They pass over what earlier files have imported and cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def clean_petsc():
    """Forget the options a test set, free what it dropped, and meet the other ranks."""
    options = PETSc.Options()
    before = options.getAll()
    yield
    for name in options.getAll().keys() - before.keys():
        options.delValue(name)
    PETSc.garbage_cleanup()
    WORLD.Barrier()


@pytest.fixture
def comm():
    return WORLD


@pytest.fixture
def untested_petsc(monkeypatch):
    """Take this PETSc for a release that is newer than any tested."""
    monkeypatch.setattr(tested_petsc, "NEWEST", (3, 0))
    tested_petsc.petsc_is_tested.cache_clear()
    yield
    tested_petsc.petsc_is_tested.cache_clear()


@pytest.fixture
def shared_path():
    """An empty folder that is the same on every rank."""
    folder = WORLD.bcast(tempfile.mkdtemp() if WORLD.rank == 0 else None)
    yield Path(folder)
    WORLD.Barrier()
    if WORLD.rank == 0:
        shutil.rmtree(folder)

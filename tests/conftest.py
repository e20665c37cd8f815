"""Two tiers: `collective` runs under mpiexec; `plain` never starts MPI, so it may start mpiexec."""

import gc
import os

from hypothesis import HealthCheck, Phase, settings

# Shared memory only: the ranks stay on this machine.
os.environ.setdefault("OMPI_MCA_btl", "self,sm")
# Skipping the probe for network hardware saves most of MPI's start-up time.
os.environ.setdefault("OMPI_MCA_pml", "ob1")
# Ranks of jobs that run side by side must neither share one core nor spin on it.
os.environ.setdefault("PRTE_MCA_hwloc_default_binding_policy", "none")
os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")

# Every rank must draw the same examples, and none may go off alone to shrink one.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_unconfigure():
    gc.unfreeze()  # Both tiers freeze what they import, which Triton would report as leaks.

"""Twelve ranks split every axis, and give a rank two different neighbours along one."""

import sys

import pytest
from support.launch import ROOT, launch

# The settings of Open MPI, then of MPICH, which must use libfabric: UCX mistakes lo's address.
TCP_OVER_LOOPBACK = {
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "MPIR_CVAR_NOLOCAL": 1,
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


@pytest.mark.alone
@pytest.mark.timeout(620)
def test_results_are_right_on_twelve_ranks_over_tcp(tmp_path):
    tests = ROOT / "tests/collective/test_any_split.py"
    pytest_run = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout=0")
    finished = launch(
        *pytest_run, tests, ranks=12, env=TCP_OVER_LOOPBACK, cwd=tmp_path, timeout=600
    )
    assert " passed" in finished.stdout

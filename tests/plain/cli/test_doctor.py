import copy
import json

import pytest
import torch
from support.launch import petsctorch

from petsctorch.runtime.diagnosis import faults


@pytest.fixture(scope="module")
def facts():
    return json.loads(petsctorch("doctor", "--json").stdout)


def test_this_installation_is_described_and_sound(facts):
    assert facts["faults"] == []
    assert facts["torch"]["version"] == torch.__version__
    assert facts["petsc4py"]["mpi"] == facts["mpi4py"]["mpi"]
    assert facts["petsc4py"]["index"] in ("int32", "int64")


def test_too_many_threads_are_reported_once_under_mpiexec():
    finished = petsctorch("doctor", ranks=2, env={"OMP_NUM_THREADS": 9999}, check=False)
    assert finished.returncode == 1
    assert finished.stdout.count("fault: OMP_NUM_THREADS asks for 9999 threads") == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mpi4py": {"mpi": "MPICH Version: 4.3.0"}}, "mpi4py uses MPICH Version: 4.3.0, but"),
        ({"mpiexec": {"version": "HYDRA build details: Version: 4.3.0"}}, "is MPICH's, but"),
        ({"torch": {"error": "ImportError: libcudnn"}}, "torch does not load: ImportError"),
    ],
)
def test_each_mismatch_is_one_fault(facts, changes, words):
    changed = copy.deepcopy(facts)
    changed["petsc4py"]["mpi"] = changed["mpi4py"]["mpi"] = "Open MPI v5.0.11"
    changed["mpiexec"]["version"] = "mpiexec (Open MPI) 5.0.11"
    for part, values in changes.items():
        changed[part] |= values
    ((fault, _),) = faults(changed)
    assert words in fault

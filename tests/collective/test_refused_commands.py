"""What `petsctorch run` and `solve` refuse. The plain tier sees such errors become one line."""

import numpy as np
import pytest
from support.build import needs_real_petsc

from petsctorch.cli import run, solve
from petsctorch.runtime.together import raised_everywhere


def assert_refused(command, arguments, words):
    with pytest.raises((OSError, ValueError), match=words) as caught:
        command.main(arguments.split())
    assert raised_everywhere(caught.value) and "\n" not in str(caught.value)


@pytest.fixture(autouse=True)
def in_an_empty_folder(shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)


@needs_real_petsc
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--cells 0", "--cells must be positive, not 0"),
        ("--plot out.doc", "out.doc must end in a picture format"),
        ("--output missing/out.h5", "missing"),
        ("--end-time 1e9 --output /dev/null", "needs a regular file"),
        ("--output a.vti", "a.vti is named as VTK"),
        ("--restart absent.h5", "absent.h5"),
    ],
)
def test_run(arguments, words):
    assert_refused(run, f"gray-scott {arguments}", words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--output x.txt", "x.txt: the name must end in"),
        ("--output no/x.npy --block-size 7", "cannot write no/x.npy"),
        ("--output a.npy", "would overwrite this input"),
    ],
)
def test_solve(comm, arguments, words):
    if comm.rank == 0:
        np.save("a.npy", np.eye(6))
    assert_refused(solve, f"a.npy {arguments}", words)

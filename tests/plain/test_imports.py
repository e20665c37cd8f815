"""What a use of the package loads, seen from a new process."""

import re

import pytest
from support.launch import ROOT, python

HEAVY = {"torch", "numba", "petsc4py", "mpi4py", "h5py", "matplotlib", "scipy", "sympy"}


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("", set()),
        ("pt.Grid(8).field(ghost=1).exchange(); pt.dmda(sizes=(8,))", {"petsc4py", "mpi4py"}),
        ("pt.as_tensor", {"petsc4py", "mpi4py", "torch"}),
        ("pt.integrate_cells(lambda y: -y, [1.0], 1)", {"torch"}),
    ],
)
def test_only_what_is_used_is_loaded(code, allowed):
    loaded = python(f"import sys, petsctorch as pt\n{code}\nprint(*sys.modules)").stdout.split()
    assert HEAVY & set(loaded) <= allowed


@pytest.mark.parametrize(
    ("package", "use", "extra"),
    [("petsc4py", "petsctorch.Grid", "petsc"), ("clawpack", "import petsctorch.claw", "claw")],
)
def test_a_missing_package_names_its_extra(package, use, extra):
    hidden = f"import sys, petsctorch; sys.modules[{package!r}] = None; {use}"
    assert f"petsctorch[{extra}]" in python(hidden, check=False).stderr


def test_a_family_of_kernels_is_used_only_through_its_door():
    source = ROOT / "src/petsctorch"
    inside = re.compile(r"petsctorch\.kernels\.(\w+)(?:\._| import _)")
    trespasses = [
        f"{path.relative_to(source)} uses {family}"
        for path in source.rglob("*.py")
        for family in inside.findall(path.read_text())
        if not path.is_relative_to(source / "kernels" / family)
    ]
    assert not trespasses

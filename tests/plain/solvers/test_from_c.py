import re
import sys
from pathlib import Path

import petsc4py
from support.launch import ROOT, launch


def test_a_c_program_loads_block_jacobi(tmp_path):
    config = petsc4py.get_config()
    home = Path(config["PETSC_DIR"])
    built, program = home / config["PETSC_ARCH"], tmp_path / "solve"
    flags = [f"-I{home}/include", f"-I{built}/include", f"-L{built}/lib", f"-Wl,-rpath,{built}/lib"]
    launch("mpicc", ROOT / "examples/solve_from_c.c", "-o", program, *flags, "-lpetsc")

    stock = launch(program, "-pc_type", "pbjacobi", ranks=2).stdout
    options = ["-pc_type", "python", "-pc_python_type", "petsctorch.BlockJacobi", "-ksp_view"]
    ours = launch(
        program, "-python", sys.executable, *options, ranks=2, env={"PETSC_DIR": home}
    ).stdout

    assert "1000 blocks of size 3" in ours
    iterations, error = re.search(r"(\d+) iterations, error (\S+)", ours).groups()
    assert stock.startswith(f"{iterations} iterations")
    assert float(error) < 1e-7

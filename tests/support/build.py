"""What kind of PETSc is installed, found without starting it, so that both tiers can ask."""

from pathlib import Path

import petsc4py
import pytest

_CONFIG = petsc4py.get_config()
_HEADER = Path(_CONFIG["PETSC_DIR"], _CONFIG["PETSC_ARCH"], "include", "petscconf.h")

IS_COMPLEX = "#define PETSC_USE_COMPLEX" in _HEADER.read_text()
SCALAR_BYTES = 16 if IS_COMPLEX else 8
INDEX_BYTES = 8 if "#define PETSC_USE_64BIT_INDICES" in _HEADER.read_text() else 4
# How -ksp_view names full and narrow storage.
WIDE, SINGLE = ("complex128", "complex64") if IS_COMPLEX else ("float64", "float32")
TIME_STEP = "-ts_dt" if petsc4py.__version__.startswith("3.24.") else "-ts_time_step"

PRECONDITIONERS = ("BlockJacobi", "LowRank", "Line", "BlockILU", *["Multigrid"] * (not IS_COMPLEX))

needs_real_petsc = pytest.mark.skipif(IS_COMPLEX, reason="refused on a complex PETSc")

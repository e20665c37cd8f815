"""Build small f2py modules with the compilers alone, since `f2py -c` needs Meson."""

import sys
import sysconfig

import numpy as np
import numpy.f2py

from support.launch import launch


def build_modules(folder, **sources):
    """Compile each Fortran source into a module of its name in `folder`."""
    work = folder / "f2py"
    work.mkdir()
    headers = (np.get_include(), numpy.f2py.get_include(), sysconfig.get_path("include"))
    flags = ["-fPIC", "-w", *(f"-I{path}" for path in headers)]
    launch("gfortran", *flags, "-c", f"{numpy.f2py.get_include()}/fortranobject.c", cwd=work)
    for name, source in sources.items():
        (work / f"{name}.f90").write_text(source)
        launch(sys.executable, "-m", "numpy.f2py", f"{name}.f90", "-m", name, "--lower", cwd=work)
        files = [f"{name}.f90", f"{name}module.c", *work.glob(f"{name}-f2pywrappers*")]
        library = folder / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
        launch("gfortran", *flags, "-shared", *files, "fortranobject.o", "-o", library, cwd=work)

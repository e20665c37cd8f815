"""End the netCDF library before MPI.

A parallel HDF5 that starts after MPI ends with it. netCDF's own exit handler comes later, starts
HDF5 again amid what is left of the process, and can crash there.
"""

import atexit
import ctypes
import functools
import sys


@functools.cache
def end_netcdf_before_mpi() -> None:
    """Call this once MPI has started. It loads nothing."""
    atexit.register(_ask_for_its_end)


def _ask_for_its_end() -> None:
    # C handlers run after Python has closed its last file, the latest first, and so before MPI's.
    if (module := sys.modules.get("netCDF4._netCDF4")) is not None and module.__file__:
        ctypes.pythonapi.Py_AtExit(ctypes.CDLL(module.__file__).nc_finalize)

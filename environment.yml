# What scripts/run installs. pyproject.toml lists the same needs for pip.
name: petsctorch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - petsc=3.26.*=real*
  - petsc4py=3.26
  - openmpi
  - mpi4py
  - pytorch-cpu
  - numba
  - numpy
  - scipy
  - h5py
  - netcdf4
  - xarray
  - matplotlib-base
  - rich
  - psutil
  - memory_profiler
  - pip

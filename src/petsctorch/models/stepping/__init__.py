"""Time stepping that is right in any units, for every model.

`schedule`, `forcing` and `sizes` need no PETSc, and serve independent cells too. The rest drives
PETSc's TS for any equations that meet `system.System`.
"""

"""Any equation on a grid, written as a torch function of the state and the operators `d`.

`operators` is what users call. It rests on a `Neighbours`, which `survey` implements to learn about
a function, `traced` to turn it into a graph, and `eager` to run it as it stands. `compiled` runs
the graph's kernels, `discretisation` picks between those two, and `equations` serves PETSc's TS.
"""

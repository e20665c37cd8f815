"""Triton, for CUDA tensors: the emitter, and how every kernel is launched.

The interpreter cannot show what breaks these rules, so the tests enforce them in other ways:

- Programs of one launch share no address that one of them writes, except by atomic addition.
- A barrier lies between a program's read and write of one address. Triton, not the kernel,
  decides which thread holds an element, and it may give one to several.
- Every index is 64 bits wide before it is multiplied, and launch grids have one dimension.
- No Python float is passed to a kernel, which would take it as float32.
- An apply reads no value on the host.

Loops with run-time bounds use `while`: Triton 3.6 cannot interpret `for` with NumPy 2.4.
"""

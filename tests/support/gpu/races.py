"""Watch the interpreter's memory accesses for what would go wrong on a GPU.

The interpreter runs programs one after another, and each statement on all elements at once. A GPU
does neither, so any address that is both read and written must be safe in every order.
"""

import contextlib
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder

from petsctorch.codegen.triton.launch import Kernel

READ, WRITE, ADD = range(3)


class Accesses:
    """The accesses of one launch: address, kind, program, and the barriers passed before it."""

    def __init__(self):
        self.records, self.barriers = [], 0

    def note(self, kind, builder, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        record = np.empty((addresses.size, 4), np.int64)
        record[:, 0], record[:, 1:] = addresses, (kind, builder.grid_idx[0], self.barriers)
        self.records.append(record)

    def verify(self, name, arguments):
        addresses, kinds, programs, barriers = np.concatenate(self.records).T
        # The stencil reads coefficients through addresses in its table.
        inside = (kinds == READ) & (name == "multiply_stencil")
        for tensor in _tensors(arguments):
            reach = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            first = tensor.data_ptr()
            inside |= (first <= addresses) & (addresses <= first + reach * tensor.itemsize)
        assert inside.all(), f"{name} reaches outside its tensors"

        order = np.lexsort((barriers, programs, addresses))
        addresses, kinds, programs, barriers = (
            part[order] for part in (addresses, kinds, programs, barriers)
        )
        changed = np.isin(addresses, addresses[kinds != READ])
        contested = changed & np.isin(addresses, addresses[kinds != ADD])
        again = (np.diff(addresses) == 0) & contested[1:]
        assert not (again & (np.diff(programs) != 0)).any(), f"{name}: programs race"
        ordered = (np.diff(barriers) != 0) | ((kinds[1:] == kinds[:-1]) & (kinds[1:] != WRITE))
        assert not (again & ~ordered).any(), f"{name}: threads of a program race"


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument
        else:
            assert not isinstance(argument, float), "Triton would round a float to 32 bits"


_patch_language, _patched = interpreter._patch_lang, set()


def _patch_language_once(function):
    """The interpreter would do so for each call within a kernel, which takes most of its time."""
    modules = frozenset(
        each for each in function.__globals__.values() if each is tl or each is tl.core
    )
    if modules not in _patched:
        _patched.add(modules)
        _patch_language(function)
    return SimpleNamespace(restore=lambda: None)


@contextlib.contextmanager
def watching():
    """Make each launch raise AssertionError on a race or on an access out of bounds."""
    accesses, run = Accesses(), Kernel.run

    def noting(name, kind, pointers_at, mask_at):
        original = getattr(InterpreterBuilder, name)

        def method(builder, *arguments):
            accesses.note(kind, builder, arguments[pointers_at], arguments[mask_at])
            return original(builder, *arguments)

        return mock.patch.object(InterpreterBuilder, name, method)

    def barrier(builder):
        accesses.barriers += 1

    def watched(kernel, programs, arguments, constants):
        accesses.records.clear()
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN slice")
            run(kernel, programs, arguments, constants)
        accesses.verify(kernel.name, arguments)

    with (
        noting("create_masked_load", READ, 0, 1),
        noting("create_masked_store", WRITE, 0, 2),
        noting("create_atomic_rmw", ADD, 1, 3),
        mock.patch.object(InterpreterBuilder, "create_barrier", barrier),
        mock.patch.object(Kernel, "run", watched),
        mock.patch.object(interpreter, "_patch_lang", _patch_language_once),
    ):
        yield

"""Keep backward passes that call MPI or PETSc on a thread that may.

torch would run the nodes of CUDA tensors on a worker of its own, but PETSc starts MPI with
MPI_THREAD_FUNNELED, under which only the thread that started it may call it.
"""

import functools
import threading
from typing import Any, TypeVar

import torch
from mpi4py import MPI

Node = TypeVar("Node", bound=type[torch.autograd.Function])

# PETSc takes one thread at a time, whatever MPI allows.
_turn = threading.RLock()


def keep_backward_passes_here() -> None:
    """Have this thread run all of its own `backward()` calls from now on.

    That includes the hooks and checkpoints of other nodes, which may call MPI too.
    """
    torch.autograd.set_multithreading_enabled(False)  # A setting of this thread alone.


def calls_mpi(node: Node) -> Node:
    """Decorate an autograd Function whose backward pass calls MPI or PETSc."""
    forward, backward = node.forward, node.backward

    @functools.wraps(forward)
    def forward_here(*arguments: Any) -> Any:
        keep_backward_passes_here()
        return forward(*arguments)

    @functools.wraps(backward)
    def backward_in_turn(*arguments: Any) -> Any:
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED and not MPI.Is_thread_main():
            raise RuntimeError(
                "this backward pass calls MPI, which was started for one thread only, and "
                f"{threading.current_thread().name} is not that one; call backward() there, with "
                "torch's multithreading off, or import mpi4py.MPI before petsc4py.PETSc"
            )
        # A pass within this one must not wait for a worker, which would wait for the turn.
        with _turn, torch.autograd.set_multithreading_enabled(False):
            return backward(*arguments)

    node.forward = staticmethod(forward_here)  # type: ignore[method-assign]
    node.backward = staticmethod(backward_in_turn)  # type: ignore[method-assign, assignment]
    return node

"""A program that prints, for each backward pass that calls MPI, how it fares on other threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import petsctorch as pt

if sys.argv[1] == "petsc":
    import petsc4py.PETSc  # noqa: F401

# torch gives this device a worker thread, as it does each GPU.
_setup_privateuseone_for_python_backend("aside")


class Aside(torch.Tensor):
    """Says that it is on that device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="aside:0")

    def __init__(self, values):
        self.values_ = values

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return cls(function(args[0].values_, *args[1:]))


class Moved(torch.autograd.Function):
    """To the device, or back. Notes the thread on which the device's node runs."""

    thread = None

    @staticmethod
    def forward(context, x):
        return x.values_.clone() if isinstance(x, Aside) else Aside(x)

    @staticmethod
    def backward(context, gradient):
        if isinstance(gradient, Aside):
            Moved.thread = threading.current_thread()
        return Moved.forward(context, gradient)


def gradient(loss, k):
    return torch.autograd.grad(loss, k, retain_graph=True)[0].item()


def runs_on_main(result, k):
    found = gradient(Moved.apply(Moved.apply(result)).real.sum(), k)
    return Moved.thread is threading.main_thread(), found


def main():
    k = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    assert not runs_on_main(k * 1, k)[0], "torch has no worker here, so nothing would be shown"
    model, grid = pt.ReactionDiffusion, pt.Grid(6, periodic=True)
    from petsctorch.bridge.scalars import SCALAR

    ones = torch.ones(grid.shape, dtype=SCALAR)
    solves = {
        "with_ghosts": lambda: pt.with_ghosts(grid, k * ones),
        "solve_stencil": lambda: pt.solve_stencil(grid, {0: k * ones, 1: -1.0}, ones),
    }
    if not SCALAR.is_complex:
        same = {"species": 1, "diffusion": 1.0, "parameters": {"k": k}}
        decay = model(grid, lambda u, k: 1 - k[..., None] * u, **same)
        solves["steady_state"] = lambda: pt.steady_state(decay, 1.0)
        solves["trajectory"] = lambda: pt.trajectory(decay, 0.5, [0.1], dt=0.02)
    for name, solve in solves.items():
        torch.autograd.set_multithreading_enabled(True)  # As it is in a new process.
        with torch.no_grad():  # A reentrant checkpoint would call it again in the backward pass.
            solve()
        assert runs_on_main(k * 1, k)[0], name
        is_on_main, found = runs_on_main(result := solve(), k)
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(gradient, result.real.sum(), k)
        if error := elsewhere.exception():
            verdict = "refused" if "started for one thread only" in str(error) else repr(error)
        else:
            verdict = "same" if abs(elsewhere.result() - found) < 1e-9 else "differs"
        for line in grid.comm.gather(f"{name} {is_on_main} {verdict} {found}") or ():
            print(line)


main()

"""Define and launch kernels, and give way to plain torch where Triton cannot."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl

from petsctorch.codegen.backends import warn_without_triton

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_PROGRAMS = 2**31 - 1
# Left without a limit, the assembler spills a few registers to reach a round number of them.
OPTIONS = {"maxnreg": 255}


class NotLaunched(Exception):
    """A kernel could not be compiled or started, so it has written nothing."""


class Kernel:
    """Decorates a Triton function. Its `tl.constexpr` parameters are passed by keyword.

    Only tuples, which hold strides, are specialised on their values, so that a stride of 1 is
    known. Other sizes and addresses never compile a kernel again, and all loads of a kernel get
    the same width, which spares the exchanges between threads that mixed widths need.
    """

    def __init__(self, function: Callable[..., None], *, may_fuse: bool = True) -> None:
        parameters = inspect.signature(function).parameters
        general = [name for name, p in parameters.items() if p.annotation is tl.tensor]
        self.name = function.__name__
        self.options = OPTIONS | {"enable_fp_fusion": may_fuse}
        self.jitted = triton.jit(function, do_not_specialize=general)
        # Triton remembers no failure, and would compile again at every call.
        self._failed: set[tuple[Any, ...]] = set()

    def __call__(self, programs: int, *arguments: Any, **constants: Any) -> None:
        """Launch on torch's current stream of the first argument's device."""
        first = arguments[0]
        if not programs:
            return
        if programs > MOST_PROGRAMS:
            raise NotLaunched(f"{self.name} needs {programs} programs, more than CUDA's limit")
        if self._failed and (first.dtype, *constants.values()) in self._failed:
            raise NotLaunched(f"{self.name} failed before")
        try:
            with torch.cuda.device(first.get_device()):
                self.run(programs, arguments, constants)
        except Exception as error:
            self._failed.add((first.dtype, *constants.values()))
            raise NotLaunched(f"{self.name} raised {type(error).__name__}: {error}") from error

    def run(self, programs: int, arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
        self.jitted[(programs,)](*arguments, **constants, **self.options)


def or_else(
    plain: Callable[..., Result],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a function that changes nothing before its last launch, given its plain twin."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def either(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            try:
                return function(*arguments, **keywords)
            except NotLaunched as error:
                reason = str(error)
            return give_way(reason, functools.partial(plain, *arguments, **keywords))

        return either

    return decorate


def give_way(reason: str, twin: Callable[[], Result]) -> Result:
    warn_without_triton(reason)
    return twin()


def padded(size: int) -> int:
    """Return the power of two that holds `size`, as each axis of a Triton tensor must be."""
    return 1 << max(size - 1, 0).bit_length()


def programs_for(items: int, each: int) -> int:
    return -(-items // each)


def vector_steps(vectors: torch.Tensor) -> tuple[int, int]:
    """Return the row and column strides of an (N,) or (N, k) tensor."""
    return vectors.stride(0), vectors.stride(1) if vectors.ndim == 2 else 0


def columns_of(vectors: torch.Tensor) -> int:
    return vectors.shape[1] if vectors.ndim == 2 else 1

"""What every petsctorch preconditioner has in common."""

import contextlib
import functools
import math
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.dense import dense_columns
from petsctorch.bridge.devices import HOST, allocator_of, device_of
from petsctorch.bridge.mat import pattern_stamp
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.staging import Staging
from petsctorch.bridge.streams import one_stream
from petsctorch.bridge.tensor import export
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.memory import ledger
from petsctorch.runtime.device import parsed_device, usable_device
from petsctorch.runtime.output import say_on_stderr
from petsctorch.runtime.together import abort_on_uncaught_exception, failing_together, require_same
from petsctorch.solvers.pc.options import Option, help_is_wanted, one_of, read_options

_Reason = PETSc.PC.FailedReason

_PRECISION = Option(
    "precision",
    "full",
    one_of("full", "single", "adaptive"),
    "storage of the factors: full, single or adaptive; arithmetic stays full",
)


def _device_choice(value: Any) -> str:
    try:
        return "auto" if str(value).lower() == "auto" else str(parsed_device(value))
    except ValueError:
        raise ValueError("auto, cpu, cuda or cuda:N") from None


_DEVICE = Option(
    "device",
    "auto",
    _device_choice,
    "where the factors live: auto (with the Vecs), cpu or cuda; elsewhere, each apply copies",
)


class Breakdown(ArithmeticError):
    """The matrix's values, such as a singular block or a NaN, allow no factorisation.

    The message names the place. The solve ends with PETSc's failure reason, not an exception.
    """


_kept_breakdowns: list[list[str]] = []


@contextlib.contextmanager
def breakdowns_kept() -> Iterator[list[str]]:
    """Yield a list that takes their messages in place of stderr, for a caller with other ways."""
    _kept_breakdowns.append([])
    try:
        yield _kept_breakdowns[-1]
    finally:
        _kept_breakdowns.pop()


class Preconditioner(ABC):
    """The context of a PETSc Python PC: options, set-up versus update, failure, views and logs.

    A subclass lists `_options`, and writes `_factor`, `_solve`, `_describe` and `nbytes`. It must
    not keep the PC or its Mat, which would leak both. It works on the device of `_like`, an empty
    tensor of PETSc's scalars, whatever device the caller's vectors are on.
    """

    _options: ClassVar[tuple[Option, ...]] = ()

    def __init__(self, **settings: Any) -> None:
        """Take each `-pc_torch_NAME` option as the keyword NAME; the database overrides it."""
        self._name = type(self).__name__
        self._known = {option.name: option for option in (_PRECISION, _DEVICE, *self._options)}
        self._settings = {name: option.default for name, option in self._known.items()}
        for name, value in settings.items():
            if name not in self._known:
                raise TypeError(f"{self._name} has no setting {name!r}, only {list(self._known)}")
            self._settings[name] = self._known[name].checked(value, name)
        self._pattern: tuple[int, int] | None = None
        self._is_set_up = False
        self._failure: str | None = None
        self._staging: Staging | None
        self._use(HOST)
        self._set_up_event = PETSc.Log.Event(f"{self._name}SetUp")
        self._apply_event = PETSc.Log.Event(f"{self._name}Apply")
        abort_on_uncaught_exception()

    @abstractmethod
    def _factor(self, pc: PETSc.PC, mat: PETSc.Mat, *, same_pattern: bool) -> None:
        """Factor `mat`. With `same_pattern`, only values changed since the last good call.

        Collective. Any error, `Breakdown` included, may be raised on some ranks alone provided no
        collective call follows here; wrap earlier rank-local work in `failing_together`.
        """

    @abstractmethod
    def _solve(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        """Write the preconditioned `x` into `out`; both (local rows,) and contiguous."""

    def _solve_many(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        """Do the same for (right-hand sides, local rows); each row is contiguous."""
        for one_x, one_out in zip(x, out, strict=True):
            self._solve(one_x, one_out, transpose=transpose)

    @abstractmethod
    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        """Return lines for `-ksp_view` after a good set-up. Collective; rank 0's are shown."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes of factors and workspace on this rank."""

    @property
    def has_failed(self) -> bool:
        """Whether the last set-up broke down; the same on all ranks."""
        return self._failure is not None

    # PETSc calls the rest.

    def destroy(self, pc: PETSc.PC) -> None:
        """Free any PETSc objects, which PETSc never does for those that are merely dropped."""
        self.reset(pc)

    def setFromOptions(self, pc: PETSc.PC) -> None:
        prefix = pc.getOptionsPrefix() or ""
        settings = self._settings | read_options(self._known.values(), prefix)
        if settings != self._settings:
            self._settings = settings
            self.reset(pc)
        if help_is_wanted():
            for name, option in self._known.items():
                line = f"  {option.flag(prefix)}: <now {settings[name]}> {option.help}"
                PETSc.Sys.Print(f"{line} (petsctorch.{self._name})", comm=pc.comm)

    def reset(self, pc: PETSc.PC) -> None:
        self._pattern = None
        self._is_set_up = False

    def setUp(self, pc: PETSc.PC) -> None:
        mat = pc.getOperators()[1]
        comm = pc.comm.tompi4py()
        pattern = pattern_stamp(mat)
        before = self._pattern, self._device
        self.reset(pc)
        self._failure = None
        try:
            with self._set_up_event, torch.no_grad():
                # Each rank may name a GPU of its own.
                require_same(comm, self._name, **self._settings | {"device": None})
                free_dropped_objects(comm)  # Such as the copies that the last set-up read.
                with failing_together(comm):
                    self._require_square(mat)
                    self._choose_device(pc, mat)
                same_pattern = (pattern, self._device) == before
                with failing_together(comm), one_stream(self._device):
                    self._factor(pc, mat, same_pattern=same_pattern)
            self._pattern = pattern
            ledger.register(self, "factors", self.nbytes, allocator=allocator_of(self._device))
        except Breakdown as breakdown:
            self._failure = str(breakdown)
            if _kept_breakdowns:
                _kept_breakdowns[-1].append(f"petsctorch.{self._name}: {breakdown}")
            elif comm.rank == 0:
                self._complain(pc, self._failure)
        self._is_set_up = True
        self.postSolve(pc)

    def preSolve(self, pc: PETSc.PC, ksp: PETSc.KSP, *_: object) -> None:
        # Before 3.26 a KSP takes over the last failure first, and only then sees a mended matrix.
        if self._failure:
            pc.setUp()
            if not self._failure:
                ksp.setConvergedReason(PETSc.KSP.ConvergedReason.CONVERGED_ITERATING)

    def postSolve(self, pc: PETSc.PC, *_: object) -> None:
        # PETSc never clears a reason, so one from a failed apply would outlive its solve.
        pc.setFailedReason(_Reason.FACTOR_NUMERIC_ZEROPIVOT if self._failure else _Reason.NOERROR)

    def apply(self, pc: PETSc.PC, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._apply(pc, self._solve, export(x, "r"), export(y, "w"), False)

    def applyTranspose(self, pc: PETSc.PC, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._apply(pc, self._solve, export(x, "r"), export(y, "w"), True)

    def matApply(self, pc: PETSc.PC, x: PETSc.Mat, y: PETSc.Mat) -> None:
        self._apply(pc, self._solve_many, dense_columns(x, "r"), dense_columns(y, "w"), False)

    def matApplyTranspose(self, pc: PETSc.PC, x: PETSc.Mat, y: PETSc.Mat) -> None:
        self._apply(pc, self._solve_many, dense_columns(x, "r"), dense_columns(y, "w"), True)

    def view(self, pc: PETSc.PC, viewer: PETSc.Viewer) -> None:
        if viewer.getType() != PETSc.Viewer.Type.ASCII:
            return
        lines = [f"precision of the factors: {self._settings['precision']}"]
        if self._device != HOST:
            copies = ", with copies of the vectors in each apply" if self._staging else ""
            lines.append(f"device: {self._device}{copies}")
        if self._failure:
            lines.append(f"set-up failed: {self._failure}")
        elif self._is_set_up:
            comm = pc.comm.tompi4py()
            lines += self._describe(comm)
            lines.append(f"storage: {comm.allreduce(self.nbytes)} bytes on all ranks together")
        for line in lines:
            viewer.printfASCII(f"  {line}\n")

    def _apply(
        self, pc: PETSc.PC, solve: Any, x: torch.Tensor, out: torch.Tensor, transpose: bool
    ) -> None:
        # A second setFromOptions() replaces the context, and PETSc does not set the new one up.
        if not self._is_set_up:
            self.setUp(pc)
        device = x.device
        with one_stream(device):
            if self._failure is None:
                try:
                    with self._apply_event:
                        if device == self._device == out.device:
                            return solve(x, out, transpose=transpose)
                        return self._staged(functools.partial(solve, transpose=transpose), x, out)
                except Exception:
                    # Raising would leave x locked for good, and the other ranks waiting.
                    self._complain(pc, traceback.format_exc())
                    pc.setFailedReason(_Reason.FACTOR_OTHER)
            # PETSc's own signal: the next norm carries it to all ranks, which then read the reason.
            out.fill_(math.inf)
        return None

    def _staged(self, solve: Any, x: torch.Tensor, out: torch.Tensor) -> None:
        if self._staging is None:
            self._staging = Staging(self._device)
            if self._settings["device"] == "auto":
                warnings.warn(
                    f"{self._name} copies vectors in each apply, since its matrix is on "
                    f"{self._device} and they are on {x.device} and {out.device}",
                    stacklevel=1,
                )
        with one_stream(self._device), one_stream(out.device):
            self._staging.run(solve, x, out)

    def _choose_device(self, pc: PETSc.PC, mat: PETSc.Mat) -> None:
        if (wanted := self._settings["device"]) == "auto":
            device = device_of(mat)
        else:
            flag = _DEVICE.flag(pc.getOptionsPrefix() or "")
            device = usable_device(wanted, flag, in_petsc=False)
        if device != self._device:
            self._use(device)

    def _use(self, device: torch.device) -> None:
        self._device, self._like = device, torch.empty(0, dtype=SCALAR, device=device)
        self._staging = None

    def _require_square(self, mat: PETSc.Mat) -> None:
        rows, columns = mat.getLocalSize()
        if rows != columns:
            raise ValueError(
                f"{self._name} needs a square matrix with rows and columns split alike, but rank "
                f"{mat.comm.rank} has {rows} rows and {columns} columns"
            )

    def _complain(self, pc: PETSc.PC, message: str) -> None:
        prefix = pc.getOptionsPrefix()
        where = f" (prefix {prefix})" if prefix else ""
        if pc.comm.size < MPI.COMM_WORLD.size:
            where += f" in a sub-solver on rank {MPI.COMM_WORLD.rank}"
        say_on_stderr(f"petsctorch.{self._name}{where}: {message}")

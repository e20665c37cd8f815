"""Run a user's script as `python` would, and end the whole job if it fails on one rank."""

import builtins
import os
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader

from petsctorch.runtime.launcher import launcher_rank
from petsctorch.runtime.output import say_on_stderr

# A script may run a script in turn, as under `petsctorch memory petsctorch claw`.
_awaiting_end: list[Callable[[int], object] | None] = []


def read_script(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise type(error)(f"cannot read the script {path}: {error.strerror}") from None


def run_script(
    path: str, arguments: Sequence[str] = (), *, on_end: Callable[[int], object] | None = None
) -> int:
    """Run the file once as `__main__`, with its own `sys.argv` and folder; return its exit code.

    Neither MPI nor PETSc is started here, so the script can still pass its own options to
    `petsc4py.init`. Its variables stay alive in `sys.modules["__main__"]`.

    If the script raises or exits with a non-zero code while other ranks may be waiting, the job
    is aborted and this call does not return. After any other non-zero result the caller must
    exit without a collective call. A file that cannot be read raises OSError.

    `on_end` gets the exit code as soon as the script stops, while its exception is being handled
    and before any abort. A caller that gives one must itself end a job that waits for a rank whose
    script has ended with code 0.
    """
    source, location = read_script(path), os.path.abspath(path)
    main = types.ModuleType("__main__")
    vars(main).update(
        __file__=location,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", location),
    )
    sys.modules["__main__"] = main
    sys.argv = [path, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(location))
    _awaiting_end.append(on_end)
    try:
        exec(compile(source, location, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        code, everywhere = _exit_code(error), _raised_everywhere(error)
        _announce_end(code)
        if not (isinstance(error, SystemExit) or (everywhere and launcher_rank())):
            # The first frame is this one, which is no part of the user's program.
            frames = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        return _leave(code, alone=not everywhere, watched_by_caller=on_end is not None)
    _announce_end(0)
    return _leave(0, alone=True, watched_by_caller=on_end is not None)


def _announce_end(code: int) -> None:
    if on_end := _awaiting_end.pop():
        on_end(code)


def _exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    if error.code is None or isinstance(error.code, int):
        return error.code or 0
    say_on_stderr(str(error.code))
    return 1


def _raised_everywhere(error: BaseException) -> bool:
    together = sys.modules.get("petsctorch.runtime.together")  # Importing it would start MPI.
    return together is not None and together.raised_everywhere(error)


def _leave(code: int, *, alone: bool, watched_by_caller: bool) -> int:
    # A rank that has started MPI would wait for the others in its exit handlers. One that has
    # not simply exits, as it would under `python`.
    if launcher_rank() is None or not {"mpi4py.MPI", "petsc4py.PETSc"} & set(sys.modules):
        return code
    from petsctorch.runtime import leaving, together

    if code and alone:
        while _awaiting_end and together.can_abort_job():
            _announce_end(code)
        together.abort_job(code)
    elif watched_by_caller:
        leaving.never_abort()
    elif not _awaiting_end and _petsc_runs_everywhere():
        leaving.meet_at_exit()  # All ranks come here, unless one waits for this one.
    return code


def _petsc_runs_everywhere() -> bool:
    from mpi4py import MPI

    petsc = sys.modules.get("petsc4py.PETSc")
    if petsc is None or MPI.Is_finalized() or not petsc.Sys.isInitialized():
        return False
    return not petsc.Sys.isFinalized() and petsc.COMM_WORLD.size == MPI.COMM_WORLD.size

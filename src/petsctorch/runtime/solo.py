"""Let rank 0 run a script as if it were the only process, while the others await its orders.

Until `settle`, the script may yet turn out to be written for all ranks. Then `rejoin` has the
others run it from its start, each as if alone too, up to the point where rank 0 waits for them.
"""

import atexit
import contextlib
import importlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from petsctorch.runtime.output import say_on_stderr

if TYPE_CHECKING:
    from mpi4py import MPI

_ORDER_TAG = 1
_DISMISSED, _RUN_THE_SCRIPT = "dismissed", "run the script"
# A worker oversleeps by at most this part of its wait.
_OVERSLEEP, _LONGEST_SLEEP_SECONDS = 1 / 32, 0.02

# Set while this process runs a script as if alone.
current: "Solo | None" = None


class Solo:
    """This process, for as long as `COMM_WORLD` and PETSc's default hold it alone.

    Args:
        comm: A communicator for orders, whose other ranks are in `obey`; None if there are none.
        is_late: This rank runs the script because rank 0 has rejoined, and so will rejoin too.
    """

    def __init__(self, comm: "MPI.Intracomm | None", *, is_late: bool = False) -> None:
        global current
        current = self
        self.comm, self.is_late, self.is_settled = comm, is_late, False
        self.on_rejoining = contextlib.ExitStack()
        self._said: set[str] = set()
        self._has_petsc = False
        self._is_in_job = comm is not None or is_late
        if self._is_in_job:
            self._shrink_world(sys.modules["mpi4py.MPI"])
        atexit.register(self._dismiss)
        os.register_at_fork(after_in_child=self._forget_workers)

    @property
    def ranks(self) -> int:
        """The number of ranks that can work for the script, this one included."""
        return 1 if self.comm is None else self.comm.size

    def order(self, ranks: Iterable[int], function: Callable[..., object], *arguments: Any) -> None:
        """Have some workers call `function(comm, *arguments)`."""
        self._send(ranks, (function, arguments))

    def _send(self, ranks: Iterable[int], message: object) -> None:
        for rank in ranks if self.comm is not None else ():
            self.comm.send(message, rank, _ORDER_TAG)  # type: ignore[union-attr]

    def preload(self, module: str) -> None:
        """Have the workers import a module, away from the script's files."""
        self.order(range(1, self.ranks), _import_elsewhere, module)

    def start_petsc(self) -> None:
        """Start PETSc, which takes all ranks, since the script may yet want it on all."""
        if self._has_petsc or not self._is_in_job:
            return
        self._has_petsc = True
        self.order(range(1, self.ranks), _start_petsc)
        petsc = _start_petsc()
        self.on_rejoining.callback(petsc.Sys.setDefaultComm, petsc.COMM_WORLD)
        petsc.Sys.setDefaultComm(petsc.COMM_SELF)
        self._shrink_world(petsc)
        package: Any = sys.modules["petsc4py"]
        self.on_rejoining.callback(setattr, package, "init", package.init)
        package.init = _take_options

    def _shrink_world(self, module: Any) -> None:
        self.on_rejoining.callback(setattr, module, "COMM_WORLD", module.COMM_WORLD)
        module.COMM_WORLD = module.COMM_SELF

    def settle(self) -> None:
        """Stay alone to the end: the script has done what the other ranks could not repeat."""
        self.is_settled = True

    def rejoin(self) -> None:
        """Give this process its job back, and have the workers run the script."""
        global current
        current = None
        self.on_rejoining.close()
        self._send(range(1, self.ranks), _RUN_THE_SCRIPT)
        self.comm = None

    def say_once(self, line: str) -> None:
        """Tell the user something about the workers, if there are any."""
        if self.ranks > 1 and line not in self._said:
            self._said.add(line)
            # From this rank, Open MPI could splice it into a line that the script is printing.
            self.order([1], _say, line)

    def _dismiss(self) -> None:
        self._send(range(1, self.ranks), _DISMISSED)
        self.comm = None

    def _forget_workers(self) -> None:
        self.comm, self.is_late, self.is_settled = None, False, True


def _say(comm: object, line: str) -> None:
    say_on_stderr(line)


def _import_elsewhere(comm: object, module: str) -> None:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
    ):
        importlib.import_module(module)


def _start_petsc(comm: object = None) -> Any:
    import petsc4py

    if "petsc4py.PETSc" not in sys.modules:  # Each `init` adds a collective exit handler.
        # PETSc's handler would turn the signal that ends a pool of processes into a crash.
        petsc4py.init([sys.argv[0], "-no_signal_handler"])
    from petsc4py import PETSc

    return PETSc


def _take_options(args: Any = None, arch: object = None, comm: object = None) -> None:
    """Stand in for `petsc4py.init`, which drops its arguments once PETSc has started."""
    words = args.split() if isinstance(args, str) else list(args or ())
    line = " ".join(f'"{word}"' if " " in word else word for word in words[1:])
    sys.modules["petsc4py.PETSc"].Options().insertString(line)


def obey(comm: "MPI.Intracomm") -> bool:
    """Carry out rank 0's orders, and sleep between them. Say whether to run the script next."""
    # Ctrl-C is for the script to answer.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        since = time.monotonic()
        # A probe looks before it fetches what has come, so it may take two to see an order.
        while not (comm.iprobe(0, _ORDER_TAG) or comm.iprobe(0, _ORDER_TAG)):
            time.sleep(min((time.monotonic() - since) * _OVERSLEEP, _LONGEST_SLEEP_SECONDS))
        order = comm.recv(source=0, tag=_ORDER_TAG)
        if order == _DISMISSED and (petsc := sys.modules.get("petsc4py.PETSc")):
            # As on rank 0, since petsc4py's exit handler is collective on what has this name.
            vars(petsc)["COMM_WORLD"] = petsc.COMM_SELF
        if order in (_DISMISSED, _RUN_THE_SCRIPT):
            signal.signal(signal.SIGINT, interrupt)
            return order == _RUN_THE_SCRIPT
        function, arguments = order
        function(comm, *arguments)

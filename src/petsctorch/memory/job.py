"""Run a script on one rank under a monitor, and have exactly one rank publish the job's report.

The ranks meet only through files. MPI belongs to the script, and is of no use once a rank has died.
"""

import contextlib
import os
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from petsctorch.memory import probes
from petsctorch.memory.deadlock import DeadlockWatch, never_started_mpi
from petsctorch.memory.journal import VERSION, Journal, journal_path, read_journal
from petsctorch.memory.line_profile import LineProfile
from petsctorch.memory.monitor import fork_rank, monitor
from petsctorch.memory.recorder import Recorder
from petsctorch.memory.report import Report, report_from_folder
from petsctorch.runtime.launcher import launcher_rank, ranks_in_job
from petsctorch.runtime.output import say_on_stderr
from petsctorch.runtime.script import run_script

_JOB_VARIABLES = (
    *("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID"),
)
_POLL_SECONDS = 0.02
# For a journal to show up on a shared file system, and for another rank to publish.
_PATIENCE_SECONDS = 30


class Job:
    """One rank's part in recording a job."""

    def __init__(self, command: Sequence[str], records: Path | None) -> None:
        self._command = list(command)
        self._rank, self._size = launcher_rank() or 0, ranks_in_job()
        # All ranks must arrive at one name without talking.
        alone = [os.getpid(), time.time()] if launcher_rank() is None else []
        identity = [*map(os.environ.get, _JOB_VARIABLES), *command, *alone]
        self._id = f"{zlib.crc32(ascii(identity).encode()):08x}"
        self._keep = records is not None
        place = "." if os.access(".", os.W_OK) else tempfile.gettempdir()
        self._folder = Path(records or Path(place, f"petsctorch-memory-{self._id}")).absolute()
        self._claim = self._folder / f"publisher-{self._id}"
        self._deadlock = DeadlockWatch(self._folder / f"idle-{self._id}", self._rank, self._size)

    def run(self, script: str, functions: Sequence[str], publish: Callable[[Report], int]) -> int:
        """Return the exit code, once in the rank's own process and once in its monitor.

        `publish` is called in one process of the whole job, and returns an exit code.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        self._claim.unlink(missing_ok=True)
        journal = Journal(journal_path(self._folder, self._rank))
        journal.write(
            "start",
            version=VERSION,
            job=self._id,
            rank=self._rank,
            size=self._size,
            host=socket.gethostname(),
            command=self._command,
            started=time.time(),
            node_memory=probes.node_memory(),
        )
        if process := fork_rank():
            code = monitor(process, journal, self._deadlock)
            if code:
                self._publish_failure(publish)
                return code if code > 0 else 128 - code
            self._deadlock.mark_ended()  # `os._exit` skips `on_end`.
            return self._publish_success(publish) if self._rank == 0 else 0

        self._deadlock.make_waits_visible()
        recorder = Recorder(journal, script, self._deadlock.pulse)
        profile = LineProfile(recorder, functions)

        def on_end(code: int) -> None:
            if os.getpid() != recorder.process:  # The script has forked.
                return
            profile.finish()
            recorder.finish(code)
            # The abort that follows would leave the monitor no time.
            if code and self._size > 1:
                self._publish_failure(publish)
            else:
                self._deadlock.mark_ended(without_mpi=never_started_mpi())

        return run_script(script, self._command[1:], on_end=on_end)

    def _is_elected(self) -> bool:
        try:
            self._claim.touch(exist_ok=False)
        except OSError:
            return False
        return True

    def _publish_failure(self, publish: Callable[[Report], int]) -> None:
        if not self._is_elected():
            # This rank's exit would have the launcher end the one that is publishing.
            deadline = time.monotonic() + _PATIENCE_SECONDS
            with contextlib.suppress(OSError):
                while not self._claim.stat().st_size and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
            return
        try:
            report = report_from_folder(self._folder)
            publish(report)
            # A killed job may have run for days, and its owner may want another form of report.
            keep = any(rank["status"].startswith("killed") for rank in report["ranks"])
        except Exception as error:  # The script's own failure matters more.
            say_on_stderr(f"petsctorch memory: no report: {error!r}")
            keep = True
        if keep or self._keep:
            say_on_stderr(
                f"petsctorch memory: the records stay in {self._folder}; "
                "--from FOLDER builds the report again"
            )
            with contextlib.suppress(OSError):
                self._claim.write_text("done")
        else:
            self._remove_records()

    def _remove_records(self) -> None:
        # With the folder gone in one step, no later rank can be elected.
        with contextlib.suppress(OSError):
            removed = self._folder.rename(self._folder.with_name(f".{self._folder.name}"))
            shutil.rmtree(removed)

    def _publish_success(self, publish: Callable[[Report], int]) -> int:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for rank in range(1, self._size):
            while True:
                records = read_journal(journal_path(self._folder, rank))
                is_current = bool(records) and records[0].get("job") == self._id
                if is_current and any(record["kind"] == "exit" for record in records):
                    break
                if not is_current and time.monotonic() > deadline:
                    break
                time.sleep(_POLL_SECONDS)
        if not self._is_elected():
            return 0
        report = report_from_folder(self._folder)
        if absent := sum(rank["status"] == "no record" for rank in report["ranks"]):
            report["notes"].append(
                f"{absent} rank(s) cannot be seen from here: "
                "give --records a folder that all nodes share."
            )
        code = publish(report)
        if self._keep:
            self._deadlock.remove()
            self._claim.write_text("done")
        else:
            self._remove_records()
        return code

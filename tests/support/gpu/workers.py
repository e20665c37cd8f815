"""Run tasks in other processes, so that one which crashes or hangs loses no other."""

import contextlib
import importlib
import multiprocessing
import os
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

_SECONDS_TO_LEAVE = 5


class Lost(Exception):
    """A task gave no result."""


def _serve(connection):
    os.dup2(2, 1)  # Standard output may hold the report.
    for module, function, arguments in iter(connection.recv, None):
        try:
            connection.send((True, getattr(importlib.import_module(module), function)(*arguments)))
        except Exception:
            connection.send((False, traceback.format_exc()))


class Worker:
    """A process that is started when it is needed, and again after it has been ended."""

    def __init__(self):
        self._process = None

    def call(self, seconds, module, function, *arguments):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((module, function, arguments))
            if not self._connection.poll(seconds):
                self.end(0)
                raise Lost(f"no result came within {seconds:.0f} s")
            is_returned, result = self._connection.recv()
        except (EOFError, OSError):
            raise Lost(f"its process ended with code {self.end()}") from None
        if not is_returned:
            raise Lost(result)
        return result

    def end(self, seconds=_SECONDS_TO_LEAVE):
        """Return the exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(OSError):
            self._connection.send(None)
        process.join(seconds)
        process.kill()
        process.join(_SECONDS_TO_LEAVE)
        return process.exitcode


def run_all(workers, function, jobs, tell, *, deadline, longest):
    """Start `function`, a (module, name), on the jobs in order, and `tell` each job and result.

    `tell` is called at once, by one thread at a time. Jobs that the deadline ends are not told.
    """
    waiting, turn = list(jobs)[::-1], threading.Lock()

    def work(worker):
        while (left := deadline - time.monotonic()) > 0:
            with turn:
                if not waiting:
                    return
                job = waiting.pop()
            try:
                result = worker.call(min(left, longest), *function, job)
            except Lost as error:
                if time.monotonic() >= deadline:
                    return
                result = {"outcome": "failed", "reason": str(error)}
            with turn:
                tell(job, result)
            if result["outcome"] == "failed":  # After one stray access, every CUDA call fails.
                worker.end()

    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            list(threads.map(work, workers))
        finally:
            waiting.clear()

"""Start programs and ranks from the plain tier, always under a time limit."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


def launch(*command, ranks=0, timeout=240, env=None, cwd=None, check=True):
    """Run a command, under mpiexec if `ranks` is given, and return its CompletedProcess."""
    words = [*(["mpiexec", "-n", ranks] if ranks else []), *command]
    with subprocess.Popen(
        [str(word) for word in words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            kill_tree(process.pid)
            out, err = process.communicate()
            pytest.fail(f"{words} hung for {timeout} s\n{out}\n{err}")
    if check and process.returncode:
        pytest.fail(f"{words} ended with code {process.returncode}\n{out}\n{err}")
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def kill_tree(pid):
    """Kill a process and its descendants; ranks have process groups of their own."""
    parent = psutil.Process(pid)
    for process in [*parent.children(recursive=True), parent]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def python(code, *arguments, **options):
    """Run Python source text in a new process."""
    return launch(sys.executable, "-c", code, *arguments, **options)


def petsctorch(*arguments, **options):
    """Run the petsctorch program."""
    return launch(sys.executable, "-m", "petsctorch", *arguments, **options)

"""Start programs and ranks from the plain tier, always under a time limit."""

import contextlib
import functools
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


def launch(*command, ranks=0, timeout=240, env=None, cwd=None, check=True, forked=False):
    """Run a command, under mpiexec if `ranks` is given, and return its CompletedProcess.

    With `forked`, a serial `python -c` or `python -m` starts with torch imported, seconds sooner.
    """
    words = [str(word) for word in (*(["mpiexec", "-n", ranks] if ranks else []), *command)]
    env = os.environ | {name: str(value) for name, value in (env or {}).items()}
    code, out, err = (_in_fork if forked and not ranks else _afresh)(words, env, cwd, timeout)
    if code is None:
        pytest.fail(f"{words} hung for {timeout} s\n{out}\n{err}")
    if check and code:
        pytest.fail(f"{words} ended with code {code}\n{out}\n{err}")
    return subprocess.CompletedProcess(words, code, out, err)


def _afresh(words, env, cwd, timeout):
    """Return the exit code, or None after the time limit, and both outputs."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, text=True, env=env, cwd=cwd, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            kill_tree(process.pid)
            return None, *process.communicate()
    return process.returncode, out, err


@functools.cache
def _fork_server():
    """It ends with this process, which holds its input."""
    command = sys.executable, "-P", Path(__file__).with_name("fork_server.py")
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _in_fork(words, env, cwd, timeout):
    server, code = _fork_server(), None
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        task = words[1:], env, os.path.abspath(cwd or "."), (os.devnull, out.name, err.name)
        try:
            print(json.dumps(task), file=server.stdin, flush=True)
            if select.select([server.stdout], [], [], timeout)[0]:
                code = int(server.stdout.readline())
        finally:
            if code is None:
                _fork_server.cache_clear()
                kill_tree(server.pid)
        return code, out.read(), err.read()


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

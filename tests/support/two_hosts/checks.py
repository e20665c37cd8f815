"""What must hold across two hosts. Each check returns a line that says what it saw."""

import json
import time
from pathlib import Path

import h5py
import numpy as np

from support.two_hosts.hosts import ADDRESSES

HERE = Path(__file__).parent
_SECONDS_TO_WAIT = 120
# Starting a job takes far fewer.
_BYTES_OF_SHARED_WORK = 500_000


def _stored(path, dataset):
    with h5py.File(path) as file:
        return json.loads(file.attrs["header"])["time"], file["fields"][dataset][...]


def pde(hosts):
    """A PDE with Multigrid, stopped and restarted on other ranks, against one rank."""
    program = HERE / "diffusion.py"
    assert "petsctorch.Multigrid" in hosts.run(program, 0.01, "half.h5")
    for name in ADDRESSES:
        assert any(hosts.cache(name).rglob("*.*")), f"{name} compiled nothing into its own cache"
    hosts.run(program, 0.02, "restarted.h5", "half.h5", east=1, west=1)
    hosts.run(program, 0.02, "alone.h5", east=1, west=0)
    half, restarted, alone = (
        _stored(hosts.folder / f"{name}.h5", "state/u")[1]
        for name in ("half", "restarted", "alone")
    )
    difference, change = abs(restarted - alone).max(), abs(restarted - half).max()
    assert difference < 1e-5 and change > 1e-2, f"{difference=}, {change=}"
    return f"3 ranks, restarted on 2, differ from one rank by {difference:.1e}"


def _wait_until(condition, job):
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while not condition():
        assert job.poll() is None, f"the job has ended:\n{job.stdout.read()}"
        assert time.monotonic() < deadline, "the job saves nothing"
        time.sleep(0.001)


def cut(hosts):
    """The cable is cut during a save; the job is killed, and restarted from its checkpoint."""
    checkpoint, program = hosts.folder / "saved.h5", HERE / "saving.py"

    def last_saved():
        return checkpoint.exists() and checkpoint.stat().st_mtime_ns

    def partial_files():
        return list(hosts.folder.glob(".saved.h5.*.partial"))

    rows, columns = np.ix_(np.arange(1400), np.arange(1500))
    cuts_within_save = 0
    for delay in 0, 0.01, 0.03:
        job = hosts.start(program, 10**6)
        earlier = last_saved()
        try:
            _wait_until(lambda earlier=earlier: last_saved() != earlier, job)
            _wait_until(partial_files, job)
            time.sleep(delay)
            hosts.set_cable("down")
            time.sleep(1)  # Each side does what it can without the other.
        finally:
            hosts.end_jobs()
            hosts.set_cable("up")
        cuts_within_save += bool(partial_files())
        saved, values = _stored(checkpoint, "u/0")
        assert (values == saved + 1e-3 * rows + 1e-7 * columns).all(), f"time {saved} is damaged"
    assert cuts_within_save, "no cut fell within a save"
    hosts.run(program, round(saved) + 1, east=2, west=1)
    assert _stored(checkpoint, "u/0")[0] == saved + 1 and not partial_files()
    return f"the checkpoint was whole after 3 cuts, of which {cuts_within_save} broke off a save"


def claw(hosts):
    """A serial PyClaw script, with whole and with rank-local arrays, against serial PyClaw."""
    program = HERE / "acoustics.py"
    hosts.run(program, "serial", east=1, west=0)
    for mode in "whole", "local":
        before = hosts.bytes_carried()
        output = hosts.run("-m", "petsctorch", "claw", f"--{mode}", program, mode)
        carried = hosts.bytes_carried() - before
        assert carried > _BYTES_OF_SHARED_WORK, f"--{mode} sent only {carried} bytes:\n{output}"
        for frame in "fort.q0000", "fort.q0002":
            found, expected = ((hosts.folder / f / frame).read_text() for f in (mode, "serial"))
            assert found.split() == expected.split(), f"{frame} differs under --{mode}"
    return "frames under --whole and --local equal serial PyClaw's"


def memory(hosts):
    """A memory report names both hosts, and the leak on one of them."""
    hosts.run("-m", "petsctorch", "memory", "--json", "report.json", HERE / "leaking.py")
    report = json.loads((hosts.folder / "report.json").read_text())
    nodes = {node["host"]: (node["ranks"], bool(node["growth_rate"])) for node in report["nodes"]}
    assert nodes == {"east": (1, False), "west": (2, True)}, nodes
    line = report["ranks"][2]["steady_growth"]["lines"][0]["source"]
    assert line.startswith("copies.append") and not report["notes"], (line, report["notes"])
    return "the report has both hosts, and the leaking line of a rank on west"


CHECKS = {check.__name__: check for check in (pde, cut, claw, memory)}

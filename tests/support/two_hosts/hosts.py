"""Two hosts on one machine: namespaces with their own names, caches and shared memory.

One virtual cable joins them to each other and to nothing else. The namespaces have no names in the
machine's tables, so the kernel removes them, with the cable, when their last process ends.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys

import psutil

ADDRESSES = {"east": "192.0.2.1", "west": "192.0.2.2"}
_CABLE = "cable"
_SECONDS_FOR_JOB = 600
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,sm,tcp",
    "OMPI_MCA_pml": "ob1",
    # Each host takes all of the machine's cores for its own.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot",
    "OMP_NUM_THREADS": "1",
}


class Hosts:
    """Make this only in the first process of a PID namespace, whose end takes all else along."""

    def __init__(self, folder):
        assert os.getpid() == 1
        self.folder = folder
        (names := folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items())
        )
        self._holders = {name: self._hold_namespaces(name, names) for name in ADDRESSES}
        peer = ("peer", "name", _CABLE, "netns", self._holders["west"].pid)
        self.on("east", "ip", "link", "add", _CABLE, "type", "veth", *peer)
        for name, address in ADDRESSES.items():
            self.on(name, "ip", "address", "add", f"{address}/24", "dev", _CABLE)
            for device in "lo", _CABLE:
                self.on(name, "ip", "link", "set", device, "up")
        # It stands in for ssh, with which mpiexec would start its daemon on the other host.
        agent = folder / "reach-west"
        agent.write_text(
            f'#!/bin/sh\nshift\nexec {shlex.join(self._entering("west"))} sh -c "$*"\n'
        )
        agent.chmod(0o755)
        self._environment = os.environ | _SETTINGS | {"PRTE_MCA_plm_ssh_agent": str(agent)}
        placed = self.run("-c", "import os; os.write(1, f'{os.uname().nodename} '.encode())")
        assert sorted(placed.split()) == ["east", "west", "west"], f"the ranks ran on: {placed}"

    @staticmethod
    def _hold_namespaces(name, names):
        set_up = (
            f"hostname {name} && mount -t tmpfs tmpfs /dev/shm && "
            f"mount --bind {shlex.quote(str(names))} /etc/hosts && echo ready && exec cat"
        )
        command = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", set_up]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not holder.stdout.readline():
            sys.exit(f"two-hosts: could not make the namespaces of {name}")
        return holder

    def cache(self, name):
        return self.folder / f"cache-{name}"

    def _entering(self, name):
        (temporary := self.folder / f"tmp-{name}").mkdir(exist_ok=True)
        namespaces = ("--net", "--uts", "--ipc", "--mount")
        return [
            *("nsenter", f"--target={self._holders[name].pid}", *namespaces),
            *("env", f"--chdir={self.folder}", f"PETSCTORCH_CACHE={self.cache(name)}"),
            f"TMPDIR={temporary}",
        ]

    def on(self, name, *command):
        """Run a command of the system on one host, and return its output."""
        words = [*self._entering(name), *map(str, command)]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    def start(self, *arguments, east=1, west=2):
        """Start Python with these arguments on so many ranks of each host; east has rank 0."""
        places = ",".join(f"{name}:{n}" for name, n in (("east", east), ("west", west)) if n)
        launcher = ("mpiexec", "--host", places, "-n", east + west, sys.executable)
        return subprocess.Popen(
            [*self._entering("east"), *map(str, (*launcher, *arguments))],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, **ranks):
        """Run a job as `start` does, and return its output."""
        job = self.start(*arguments, **ranks)
        try:
            output = job.communicate(timeout=_SECONDS_FOR_JOB)[0]
        finally:
            self.end_jobs()
        assert job.returncode == 0, f"{arguments} ended with code {job.returncode}:\n{output}"
        return output

    def end_jobs(self):
        """Kill what is left of any job, as a scheduler would."""
        holders = {holder.pid for holder in self._holders.values()}
        left = [p for p in psutil.Process().children(recursive=True) if p.pid not in holders]
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=10)

    def set_cable(self, state):
        """Put the cable "up" or "down"."""
        self.on("west", "ip", "link", "set", _CABLE, state)

    def bytes_carried(self):
        (link,) = json.loads(self.on("east", "ip", "-json", "-stats", "link", "show", _CABLE))
        return sum(link["stats64"][way]["bytes"] for way in ("rx", "tx"))

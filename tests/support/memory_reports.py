"""Run a script under `petsctorch memory`."""

from petsctorch.memory.saved import load_report
from support.launch import petsctorch

MIB = 2**20


def report_of(folder, source, *arguments, flags=(), **options):
    """Save `source` as sim.py, and return its CompletedProcess and its report."""
    (folder / "sim.py").write_text(source)
    command = ("memory", "--json", "report.json", *flags, "sim.py", *arguments)
    run = petsctorch(*command, cwd=folder, timeout=60, **options)
    return run, load_report(folder / "report.json")

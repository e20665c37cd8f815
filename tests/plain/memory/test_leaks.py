"""`petsctorch memory` on scripts that leak, or only seem to, and beside memory_profiler."""

import contextlib
import linecache
import re
import sys
import weakref

import mprof
import numpy as np
import psutil
import pytest
import torch
from support.build import SCALAR_BYTES
from support.launch import launch
from support.memory_reports import MIB, report_of

from petsctorch.memory import comparison, outputs
from petsctorch.memory.census import take_census
from petsctorch.memory.keeping import KeepingTrace

LEAKING = f"""
import time
import numpy as np
from petsc4py import PETSc
import petsctorch as pt

class Log:
    history = []

def advance(values, step):
    before = values.copy()
    saved = before + 1
    after = saved * 2
    Log.history.append(saved)
    return after

@profile
def main():
    u, values = PETSc.Vec().createSeq(2**20 // {SCALAR_BYTES}, comm=PETSc.COMM_SELF), np.ones(2**16)
    u.set(1)
    vecs = []
    with pt.memory_phase("set-up"):
        np.ones(20 * 2**20).sum()
    for step in range(80):
        work = np.ones(2**19)
        if PETSc.COMM_WORLD.rank == 0:
            Log.history.clear()
            vecs.clear()
        with pt.memory_phase("solve"):
            values = advance(values, step)
        with pt.memory_phase("output $1.0$"):
            vecs.append(u.copy())
        del work
        time.sleep(0.02)

if PETSc.COMM_WORLD.rank == 0:
    larger = np.ones(2**22)
main()
"""


@pytest.fixture(scope="module")
def leaking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaking")
    return (*report_of(folder, LEAKING, flags=("--mprof", "plots"), ranks=2), folder)


def test_a_leak_below_the_peak_on_one_rank_is_traced_to_its_lines_and_phases(leaking):
    run, report, _ = leaking
    calm, leaky = report["ranks"]
    growth = leaky["steady_growth"]
    assert calm["steady_growth"] is None and report["worst_rank"] == 0
    assert growth["rss"] < leaky["peak_rss"] - 20 * MIB
    (solve,) = (phase for phase in leaky["phases"] if phase["name"] == "solve")
    # A step takes at least its sleep, and at most its share of the time with the report's work.
    assert 0.8 * 80 / (solve["end"] - solve["start"]) < growth["rate"] / (1.5 * MIB) < 1.1 / 0.02
    lines = {line["source"]: line["rate"] / growth["rate"] for line in growth["lines"]}
    shares = {"vecs.append(u.copy())": 2 / 3, "saved = before + 1": 1 / 3}
    assert lines == pytest.approx(shares, abs=0.08)
    assert [phase["name"] for phase in growth["phases"]] == ["output $1.0$", "solve"]
    assert [one["variable"] for one in growth["objects"][:2]] == ["vecs in main()", "Log.history"]
    for shown in run.stdout, outputs.as_html(report):
        assert "Steady growth on rank 1" in shown and "saved = before + 1" in shown
    assert report["functions"][0]["lines"][-1]["runs"] == 80, "the two tracers work side by side"


def test_the_forecast_is_the_nodes_free_memory_over_the_rate(leaking):
    run, report, _ = leaking
    (node,) = report["nodes"]
    assert node["memory"] == psutil.virtual_memory().total
    assert node["growth_rate"] == report["ranks"][1]["steady_growth"]["rate"]
    in_use = node["memory"] - node["seconds_until_full"] * node["growth_rate"]
    assert 150 * MIB < in_use < node["peak"] and "would be full" in run.stdout
    rows = {row["figure"]: row for row in comparison.compare_reports(report, report)}
    assert rows["steady growth per second"]["after"] == node["growth_rate"]


def test_both_censuses_show_their_objects_and_name_their_percentages(leaking):
    report = leaking[1] | {"worst_rank": 1}
    text = outputs.as_text(report)
    assert re.search(r"objects on rank 1 at last.*\n.*\n +40.0 MiB +80 .* Log.history\n", text)
    assert "Largest objects on rank 1 at its fullest" in text
    assert re.findall(r"\d% (\D+) \(", text) == ["at its fullest", "at last"]
    assert text.count("%") == 2


def test_mprof_reads_and_draws_each_ranks_timeline(leaking):
    _, report, folder = leaking
    for rank, path in zip(report["ranks"], sorted((folder / "plots").iterdir()), strict=True):
        read = mprof.read_mprofile_file(path)
        assert max(read["mem_usage"]) * MIB == pytest.approx(rank["peak_rss"], rel=0.02)
        assert read["timestamp"][-1] == pytest.approx(path.stat().st_mtime, abs=60)
        assert len(read["func_timestamp"]) == 3
    plot = (sys.executable, "-m", "mprof", "plot", "--backend", "agg", "-o", "rank.svg", 1)
    launch(*plot, cwd=folder / "plots")
    picture = (folder / "plots" / "rank.svg").read_text()
    assert "sim.py, rank 1" in picture and "set-up" in picture


def test_a_script_that_warms_up_fills_an_array_and_oscillates_raises_no_alarm(tmp_path):
    source = """
import collections, time, numpy as np
recent, results, batch = collections.deque(maxlen=30), np.empty((100, 2**15)), []
for step in range(100):
    recent.append(np.ones(2**16))
    results[step] = step
    batch = [*batch, np.ones(2**16)] if step % 20 else []
    time.sleep(0.01)
"""
    run, report = report_of(tmp_path, source)
    assert report["ranks"][0]["steady_growth"] is None and "Steady" not in run.stdout


def test_a_loop_of_calls_that_hold_the_gil_is_judged_and_other_threads_are_noted(tmp_path):
    source = """import ctypes, threading, time
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
kept, solve = [], ctypes.PyDLL(None).usleep
for step in range(16):
    solve(60_000)
    kept.append(b"x" * 2**21)
"""
    report = report_of(tmp_path, source)[1]
    growth = report["ranks"][0]["steady_growth"]
    assert 0.8 * 16 / report["ranks"][0]["seconds"] < growth["rate"] / (2 * MIB) < 1.2 / 0.06
    assert growth["lines"][0]["line"] == 6 and "other threads ran too" in report["notes"][0]


def test_a_census_says_where_it_stopped_counting():
    history = [np.ones(1) for _ in range(10_001)]
    notes = take_census(sys._getframe())["notes"]
    assert f"stopped at {len(history) - 1:,} items of history in test_" in " ".join(notes)


def test_a_census_finds_what_autograd_keeps_and_computes_nothing_again():
    calls, weight = [], torch.ones(2**18, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(id, calls.append):  # As a checkpoint does.
        total = weight.exp().sum()
    for step in range(5):
        total = total + (weight + step).tanh().sum()
    (total.detach() + weight.tanh().sum()).backward()
    objects = take_census(sys._getframe())["objects"]
    kept = next(one for one in objects if one["variable"].startswith("total in"))
    assert (kept["count"], kept["bytes"], calls) == (5, 5 * MIB, [])
    assert kept["description"] == "tensor (262144,) saved by autograd"


def test_a_trace_tells_the_line_that_keeps_from_those_that_pass_a_value_on():
    def rate(u):
        left, right = np.roll(u, 1), np.roll(u, -1)
        return left + right

    def run(state, history):
        for _ in range(30):
            slope = rate(state["u"])
            new = state["u"] + 0.1 * slope
            history.append(new.copy())
            state["u"] = new

    trace, state, history = KeepingTrace(budget=60), {"u": np.ones(20_000)}, []
    trace.start(sys._getframe())
    run(state, history)
    trace.stop()
    trace.stopped += 3600  # Count all steps, however a busy machine spaced them.
    kept = {linecache.getline(*place).strip(): n for (place, _), n in trace.kept().items()}
    assert kept["history.append(new.copy())"] > 0.95 * sum(kept.values())


def test_tracing_changes_nothing_that_a_program_can_see():
    def pieces():
        for size in range(1, 4):
            piece = np.ones(size)
            yield piece
            yield piece.size

    def resized(total):
        def add(piece):
            nonlocal total
            total += np.sum(piece)

        array = np.ones(5)
        for piece in pieces():
            add(piece)
            with trace.paused():
                take_census(sys._getframe())
        with contextlib.suppress(ZeroDivisionError):
            (lambda: 1 / 0)()
        assert trace.is_running and trace.cost > 0
        array.resize(11)  # It refuses if anything else refers to the array.
        return total, array.size, weakref.ref(array)

    before, trace = sys.gettrace(), KeepingTrace(budget=60)
    trace.start(sys._getframe())
    total, size, reference = resized(0)
    trace.stop()
    assert (total, size, reference(), sys.gettrace()) == (12, 11, None, before)


POOL = """
import multiprocessing, sys

@profile
def square(number):
    return number * number

@profile(stream=sys.stderr, precision=3)
def main():
    for method in "spawn", "forkserver", "fork":
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.map(square, [2, 3]))

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["sim"])
    main()
"""


def test_a_bare_profile_works_in_every_kind_of_pool(tmp_path):
    run, report = report_of(tmp_path, POOL)
    assert run.stdout.count("[4, 9]") == 3 and "Error" not in run.stderr
    assert [function["name"] for function in report["functions"]] == ["main"]
    (note,) = report["notes"]
    assert note == "no function named square was called, except perhaps in a thread or a worker"
    listed = re.search(r"\n +12 +(\d+\.\d{3}) MiB +\S+ MiB +3 +print\(method", run.stderr)
    assert float(listed[1]) == pytest.approx(report["peak_rss"] / MIB, abs=3)


DMDA_AND_VECS = """
from petsc4py import PETSc

@profile
def build():
    da = PETSc.DMDA().create((128, 128, 128), stencil_width=1)
    u = da.createGlobalVec(); u.set(1)
    v = da.createLocalVec(); v.set(1)
    w = u.copy()
    v.destroy()
    return da, u, w

build()
"""


def test_line_figures_agree_with_memory_profilers(tmp_path):
    (function,) = report_of(tmp_path, DMDA_AND_VECS)[1]["functions"]
    ours = {line["line"]: line for line in function["lines"] if "change" in line}
    listing = launch(sys.executable, "-m", "memory_profiler", "sim.py", cwd=tmp_path).stdout
    rows = re.findall(r"^ *(\d+) +(\S+) MiB +(\S+) MiB", listing, re.MULTILINE)[1:]
    theirs = {int(line): (float(rss), float(change)) for line, rss, change in rows}
    assert theirs.keys() == ours.keys() and theirs[7][1] == pytest.approx(2 * SCALAR_BYTES, abs=1)
    for line, (rss, change) in theirs.items():
        assert ours[line]["change"]["max"] / MIB == pytest.approx(change, abs=1)
        # The two programs' own imports differ.
        assert ours[line]["rss"]["max"] / MIB == pytest.approx(rss, abs=15)

"""The checks that stand in for a GPU must catch the faults that they are there for."""

import time
from unittest import mock

import pytest
import torch
from support.gpu.placement import following_devices
from support.gpu.workers import Worker, run_all
from support.launch import ROOT, python

from petsctorch.codegen.triton import replay

pytestmark = pytest.mark.triton

PLANTED = """
import sys, torch, triton.language as tl
from petsctorch.codegen.triton.launch import Kernel, NotLaunched
from support.gpu.races import watching

@Kernel
def reverse(x: tl.tensor, shift: tl.tensor, BARRIER: tl.constexpr):
    i = tl.arange(0, 4)
    values = tl.load(x + shift + i)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + 3 - i, values)

x = torch.zeros(8)[:4]
for programs, shift, barrier in [(1, 0, True), (1, 0, False), (2, 0, True), (1, 1, True)]:
    reverse._failed.clear()
    try:
        with watching():
            reverse(programs, x, shift, BARRIER=barrier)
        print("safe")
    except NotLaunched as error:
        print(error.__cause__)
"""


def test_races_and_stray_reads_are_caught(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    settings = {"TRITON_INTERPRET": 1, "PYTHONPATH": ROOT / "tests"}
    assert python("import planted", cwd=tmp_path, env=settings).stdout.splitlines() == [
        "safe",
        "reverse: threads of a program race",
        "reverse: programs race",
        "reverse reaches outside its tensors",
    ]


def test_mixed_devices_are_caught():
    with following_devices():
        host, device = torch.arange(3), torch.arange(3, device="cuda")
        assert (device[host] * 2).is_cuda
        assert (device.cpu() + host).is_cpu
        assert host.to(device.device).is_cuda and host.is_cpu
        faults = [lambda: host + device, lambda: host[device], device[1:].numpy]
        faults += [lambda: torch.stack([host[0], device[0]]), lambda: host[0].add_(device[0])]
        for fault in faults:
            with pytest.raises(AssertionError, match=r"both the host|NumPy"):
                fault()


def test_launches_and_waits_are_counted():
    with following_devices() as device:
        x = torch.ones(3, device="cuda")
        y = x[1:].view(1, 2) * 2
        x.copy_(x[:])
        assert (device.launches.total(), device.waits.total()) == (2, 0)
        assert y.tolist() == [[2, 2]] and x[0] and x.cpu().sum() + x.new_tensor(1.0).item() == 4
        assert device.waits.total() == 5


def test_a_graph_keeps_its_addresses_and_may_not_wait():
    with following_devices():
        out, given = torch.zeros(1, device="cuda"), [torch.ones(1, device="cuda")]
        (step,) = replay.replayed([lambda: out.add_(2 * given[0])], lambda: 0, out)
        step(), step()
        given[0] += 1
        given[0] = 0 * out  # The graph still reads the other.
        step()
        assert out.item() == 8
        (step,) = replay.replayed([out.item], lambda: 0, out)
        with pytest.raises(AssertionError, match="waits within a graph"):
            step(), step()


def test_launches_go_on_if_a_graph_cannot_be_captured(monkeypatch):
    """Where there is no GPU, torch really refuses."""
    monkeypatch.setattr(replay.Replayer, "_can_capture", True)
    captured, runs = replay._captured, []
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    with following_devices(), mock.patch.object(replay, "_captured", captured):
        (step,) = replay.replayed([lambda: runs.append(1)], lambda: 0, torch.ones(1, device="cuda"))
        with pytest.warns(RuntimeWarning, match="one by one") as caught:
            step(), step(), step()
    assert (len(runs), len(caught)) == (3, 1)


def test_a_check_that_crashes_or_hangs_loses_no_other():
    passing, told = "{'outcome': 'passed'}", []
    jobs = ["__import__('os')._exit(7)", passing, "__import__('time').sleep(99)", "1 / 0", passing]
    worker = Worker()
    limits = {"deadline": time.monotonic() + 99, "longest": 5}
    run_all([worker], ("builtins", "eval"), jobs, lambda _, result: told.append(result), **limits)
    late = {"deadline": time.monotonic() + 0.1, "longest": 5}  # It is unfinished, and not failed.
    run_all([worker], ("builtins", "eval"), jobs[2:], lambda _, result: told.append(result), **late)
    worker.end()
    assert [result.get("reason", "").strip().split("\n")[-1] for result in told] == [
        "its process ended with code 7",
        "",
        "no result came within 5 s",
        "ZeroDivisionError: division by zero",
        "",
    ]

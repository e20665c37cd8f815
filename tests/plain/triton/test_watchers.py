"""The checks that stand in for a GPU must catch the faults that they are there for."""

import pytest
import torch
from support.gpu.placement import following_devices
from support.launch import ROOT, python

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
        for fault in (lambda: host + device, lambda: host[device], device[1:].numpy):
            with pytest.raises(AssertionError, match=r"both the host|NumPy"):
                fault()

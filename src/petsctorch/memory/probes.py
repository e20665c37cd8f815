"""Measure this process's memory, in bytes. None means that the system has no such figure."""

import ctypes
import functools
import os
import resource
import sys
from typing import Any

_KIB = 1024


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@functools.cache
def _glibc(name: str, result: Any) -> Any:
    function = getattr(ctypes.PyDLL(None), name, None)
    if function is not None:
        function.restype = result
    return function


def proc_figures(name: str) -> dict[str, int]:
    """Return the sizes listed in `/proc/self/NAME`, or nothing where there is no such file."""
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            lines = [line.split() for line in file]
    except OSError:
        return {}
    return {line[0][:-1].decode(): int(line[1]) * _KIB for line in lines if line[-1:] == [b"kB"]}


def rss() -> int:
    """Return the resident memory. It counts shared libraries in full. Takes microseconds."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        import psutil

        return int(psutil.Process().memory_info().rss)


def peak_rss() -> int:
    """Return the kernel's high-water mark of resident memory, which misses no spike."""
    # Linux's getrusage starts from the peak of the parent process, so it is the second choice.
    peak = proc_figures("status").get("VmHWM")
    if peak is not None:
        return peak
    unit = 1 if sys.platform == "darwin" else _KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def pss_and_uss() -> tuple[int | None, int | None]:
    """Return this process's fair share of its resident pages, and the pages only it uses.

    The kernel walks the page tables for this, which takes milliseconds.
    """
    figures = proc_figures("smaps_rollup")
    if "Pss" not in figures:
        return None, None
    return figures["Pss"], figures["Private_Clean"] + figures["Private_Dirty"]


def _malloc_info() -> _MallocInfo | None:
    mallinfo2 = _glibc("mallinfo2", _MallocInfo)
    return None if mallinfo2 is None else mallinfo2()


def live_heap() -> int | None:
    """Return the bytes allocated with malloc and not yet freed, touched or not."""
    info = _malloc_info()
    return None if info is None else info.uordblks + info.hblkhd


def free_heap() -> int | None:
    """Return the freed bytes that malloc keeps for reuse. Not all of them need be resident."""
    info = _malloc_info()
    return None if info is None else info.fordblks


def malloc_trim() -> None:
    """Hand freed heap back to the system, where the C library can; only then does RSS fall."""
    trim = _glibc("malloc_trim", ctypes.c_int)
    if trim is not None:
        trim(ctypes.c_size_t(0))


def gpu_memory() -> tuple[int | None, int | None]:
    """Return what torch has allocated and reserved on GPUs, without importing or starting it."""
    cuda = sys.modules.get("torch.cuda")
    if not getattr(cuda, "is_initialized", bool)():
        return None, None
    assert cuda is not None
    devices = range(cuda.device_count())
    return sum(map(cuda.memory_allocated, devices)), sum(map(cuda.memory_reserved, devices))

"""Measure this process's memory, in bytes. None means that the system has no such figure."""

import ctypes
import functools
import os
import re
import resource
import sys
from typing import Any

from petsctorch.memory import holding_gil

_KIB = 1024
_FIGURE = re.compile(rb"\n(\w+):\s+(\d+) kB")
_WORTH_ASKING = 1 << 16
BYTES_PER_PYTHON_BLOCK = 64


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@functools.cache
def _libc(name: str, result: Any) -> Any:
    function = getattr(ctypes.PyDLL(None), name, None)
    if function is not None:
        function.restype = result
    return function


def proc_figures(name: str, process: int | str = "self") -> dict[str, int]:
    """Return the sizes listed in `/proc/PROCESS/NAME`, or nothing where there is no such file."""
    try:
        with open(f"/proc/{process}/{name}", "rb") as file:
            text = file.read()
    except OSError:
        return {}
    return {key.decode(): int(size) * _KIB for key, size in _FIGURE.findall(text)}


def mapped_and_rss() -> tuple[int, int]:
    """Return the size of the address space, and of its resident part. Takes microseconds."""
    try:
        mapped, resident = holding_gil.read_start(b"/proc/self/statm").split()[:2]
    except ValueError:
        import psutil

        sizes = psutil.Process().memory_info()
        return int(sizes.vms), int(sizes.rss)
    return int(mapped) * resource.getpagesize(), int(resident) * resource.getpagesize()


def rss() -> int:
    """Return the resident memory. It counts shared libraries in full. Takes microseconds."""
    return mapped_and_rss()[1]


def peak_rss() -> int:
    """Return the kernel's high-water mark of resident memory, which misses no spike."""
    # Linux's getrusage starts from the peak of the parent process, so it is the second choice.
    peak = proc_figures("status").get("VmHWM")
    if peak is not None:
        return peak
    return peak_in(resource.getrusage(resource.RUSAGE_SELF))


def peak_in(usage: resource.struct_rusage) -> int:
    """Return the peak RSS in a resource usage record, whose unit differs between systems."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else _KIB)


def resident(address: int, nbytes: int) -> int:
    """Return how much of an allocation is in memory; pages never touched are not."""
    if nbytes < _WORTH_ASKING:
        return nbytes
    page = resource.getpagesize()
    start = address - address % page
    length = address + nbytes - start
    flags = ctypes.create_string_buffer(-(-length // page))
    if _libc("mincore", ctypes.c_int)(ctypes.c_void_p(start), ctypes.c_size_t(length), flags):
        return nbytes
    return min(nbytes, (len(flags) - flags.raw.count(0)) * page)


def pss_and_uss(process: int | str = "self") -> tuple[int | None, int | None]:
    """Return this process's fair share of its resident pages, and the pages only it uses.

    The kernel walks the page tables for this, which takes milliseconds.
    """
    figures = proc_figures("smaps_rollup", process)
    if "Pss" not in figures:
        return None, None
    return figures["Pss"], figures["Private_Clean"] + figures["Private_Dirty"]


def _malloc_info() -> _MallocInfo | None:
    mallinfo2 = _libc("mallinfo2", _MallocInfo)
    return None if mallinfo2 is None else mallinfo2()


def live_heap() -> int | None:
    """Return the bytes allocated with malloc and not yet freed, touched or not."""
    info = _malloc_info()
    return None if info is None else info.uordblks + info.hblkhd


def allocated() -> int:
    """Return the live heap plus an estimate for Python's small objects, which are not in it."""
    return (live_heap() or 0) + sys.getallocatedblocks() * BYTES_PER_PYTHON_BLOCK


def node_memory() -> int:
    """Return the machine's physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()


def free_heap() -> int | None:
    """Return the freed bytes that malloc keeps for reuse. Not all of them need be resident."""
    info = _malloc_info()
    return None if info is None else info.fordblks


def malloc_trim() -> None:
    """Hand freed heap back to the system, where the C library can; only then does RSS fall."""
    trim = _libc("malloc_trim", ctypes.c_int)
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

"""The disk cache of compiled kernels."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.launch import python

from petsctorch.codegen import disk_cache
from petsctorch.codegen.cpu.machine import traced

# Imports no torch, so that a process starts quickly.
SCALE = """if True:
    import sys
    from petsctorch.codegen.cpu.machine import traced

    @traced
    def scale(code, factor):
        written.append(factor)
        return code.integer() * factor

    written = []
    for factor in map(int, sys.argv[1:]):
        print(scale(factor)(1), "compiled" if factor in written else "cached")
    """


def run_afresh(factor=3):
    """Return the result of a kernel that only the disk can know, and whether it did."""
    written = []

    @traced
    def scale(code, factor):
        written.append(factor)
        return code.integer() * factor

    return scale(factor)(2), not written


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("PETSCTORCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    disk_cache.cache_folder.cache_clear()
    yield tmp_path / "cache"
    disk_cache.cache_folder.cache_clear()


def test_processes_that_start_at_once_never_swap_kernels(folder):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda first: python(SCALE, first, 7).stdout.split(), (2, 3, 5)))
    assert [words[::2] for words in runs] == [["2", "7"], ["3", "7"], ["5", "7"]]
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 4
    words = python(SCALE, 2, 3, 5, 7).stdout.split()
    assert (words[::2], words[1::2]) == (["2", "3", "5", "7"], ["cached"] * 4)


def test_constants_have_files_of_their_own(folder):
    assert [run_afresh(3), run_afresh(4)] == [(6, False), (8, False)]
    assert [run_afresh(3), run_afresh(4)] == [(6, True), (8, True)]


def test_a_damaged_file_is_rebuilt(folder):
    run_afresh()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    flipped = whole[:300] + bytes([whole[300] ^ 1]) + whole[301:]
    for damaged in (b"", whole[:20], whole[:-1], flipped, bytes(len(whole))):
        path.write_bytes(damaged)
        assert [run_afresh(), run_afresh()] == [(6, False), (6, True)]


def test_a_file_that_cannot_be_written_costs_only_a_compilation(folder):
    run_afresh()
    (path,) = folder.iterdir()
    path.unlink()
    path.mkdir()
    assert run_afresh() == (6, False)
    assert list(folder.iterdir()) == [path]


@pytest.mark.parametrize("fault", ["a file", "writable by all", "read-only"])
def test_an_unusable_folder_gives_way_to_a_temporary_one(folder, fault):
    if fault == "a file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o777 if fault == "writable by all" else 0o500)
    assert [run_afresh(), run_afresh()] == [(6, False), (6, True)]
    assert disk_cache.cache_folder().parent.name == "temporary"


def test_with_no_usable_folder_kernels_are_compiled_each_time(folder):
    folder.touch()
    (folder.parent / "temporary" / f"petsctorch-{os.getuid()}").touch()
    assert [run_afresh(), run_afresh()] == [(6, False), (6, False)]


def test_a_change_to_an_imported_source_changes_the_key(tmp_path, monkeypatch):
    package = tmp_path / "petsctorch"
    package.mkdir()
    (package / "top.py").write_text("from petsctorch.middle import (\n    helper,\n)\n")
    (package / "middle").mkdir()
    (package / "middle/__init__.py").write_text("from petsctorch import bottom\n")
    monkeypatch.setattr(disk_cache, "_SOURCE_ROOT", tmp_path)
    monkeypatch.setattr(disk_cache, "_source", disk_cache._source.__wrapped__)
    digests = set()
    for text in ("x = 1", "x = 2"):
        (package / "bottom.py").write_text(text)
        digests.add(disk_cache.source_digest.__wrapped__("petsctorch.top"))
    assert len(digests) == 2


def test_the_library_runs_without_petsc_and_compiles_once(folder):
    code = """if True:
        import sys
        sys.modules.update(petsc4py=None, mpi4py=None)
        import torch
        from petsctorch import kernels
        for name in kernels.__all__:
            getattr(kernels, name)
        a = 2 * torch.eye(2).repeat(3, 1, 1)
        print(kernels.bmm(kernels.inverse(a), a).sum().item())
        """
    stamps = []
    for _ in range(2):
        assert python(code, forked=True).stdout == "6.0\n"
        stamps.append({path: path.stat().st_mtime_ns for path in folder.iterdir()})
    assert len(stamps[0]) == 3  # The third looks for failed blocks.
    assert stamps[0] == stamps[1]

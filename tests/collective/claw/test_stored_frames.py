"""Frames of version 1 and other writers' frames, as they were written, re-saved and damaged."""

import pickle
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from mpi4py import MPI
from support.claw import whole
from support.damage import damaged, memory_capped

import petsctorch.claw as parallel
from petsctorch.claw import slabs
from petsctorch.claw.fileio import metadata

SAMPLES = Path(__file__).parents[2] / "samples" / "frames-1"
FORMATS = ["ascii", "hdf5", "petsc"]
Q, AUX = np.arange(24.0).reshape(2, 4, 3) / 8, 1 + np.arange(12.0).reshape(1, 4, 3)
WORLD = MPI.COMM_WORLD


def on_first(work, *arguments):
    WORLD.Barrier()
    if WORLD.rank == 0:
        work(*arguments)
    WORLD.Barrier()


def edited(folder, file_format, edit):
    """Read the sample frame, once `edit(folder)` has changed a copy of it."""
    on_first(lambda: edit(shutil.copytree(SAMPLES / file_format, folder, dirs_exist_ok=True)))
    with memory_capped():
        return parallel.Solution(2, path=folder).state


def substitute(pattern, replacement, names):
    def edit(folder):
        for path in folder.glob(names):
            path.write_bytes(re.sub(pattern, replacement, path.read_bytes()))

    return edit


def in_hdf5(change):
    def edit(folder):
        with h5py.File(folder / "claw0002.hdf", "r+") as file:
            change(file)

    return edit


def assert_is_sample(state):
    np.testing.assert_array_equal(whole(state), Q)
    np.testing.assert_array_equal(whole(state, "aux"), AUX)
    assert (state.t, state.patch.lower_global, state.patch.upper_global) == (0.25, [0, 1], [2, 2.5])


@pytest.mark.parametrize("file_format", FORMATS)
def test_version_1_still_reads(file_format):
    state = parallel.Solution(2, path=SAMPLES / file_format).state
    assert_is_sample(state)
    data = {"gamma": 1.4, "table": np.arange(6.0).reshape(2, 3), "n": 3, "name": "é"}
    np.testing.assert_equal(state.problem_data, data)
    assert state.index_capa == 0


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_later_version_is_refused(shared_path, monkeypatch, file_format):
    solution = parallel.Solution(2, path=SAMPLES / file_format)
    with monkeypatch.context() as later:
        later.setattr(metadata, "_VERSION", 2)
        solution.write(2, shared_path, file_format)
    with pytest.raises(ValueError, match=r"has frame format 2, but .* reads only format 1"):
        parallel.Solution(2, path=shared_path)


@pytest.mark.parametrize("most", [1, 5, 9, 17])
@pytest.mark.parametrize("file_format", FORMATS)
def test_rank_0_takes_less_than_a_row_at_a_time_if_need_be(
    shared_path, monkeypatch, file_format, most
):
    monkeypatch.setattr(slabs, "_SLAB_VALUES", most)
    for order in "FC":
        boxes = slabs.slab_boxes((4, 3, 5), 1, order)
        assert max(np.prod(slabs.box_shape(1, box)) for box in boxes) <= most
    parallel.Solution(2, path=SAMPLES / file_format).write(
        2, shared_path, file_format, write_aux=True
    )
    assert_is_sample(parallel.Solution(2, path=shared_path).state)
    for path in SAMPLES.glob(f"{file_format}/*.[qa]0002"):
        assert (shared_path / path.name).read_text() == path.read_text()


def as_utf16(folder):
    for path in folder.glob("fort.[tqa]0002"):
        path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")


def repacked(file):
    old = file.pop("patch1/q")
    file.create_dataset("patch1/q", data=old, dtype=">f4", chunks=(1, 3, 2), compression="gzip")
    file["notes"] = "added by hand"


RESAVED = {
    "fortran D": ("ascii", substitute(rb"e\+", b"D+", "fort.[tqa]*")),
    "fortran long exponent": ("ascii", substitute(rb"e\+", b"+0", "fort.[tqa]*")),
    "wrapped lines": ("ascii", substitute(rb"(\d) +(\d)", rb"\1\n\2", "fort.q*")),
    "older clawpack": ("ascii", substitute(rb"(?s) +0 +num_ghost.*", b"", "fort.t*")),
    "powershell": ("ascii", as_utf16),
    "repacked": ("hdf5", in_hdf5(repacked)),
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_resaved_frame_reads_the_same(shared_path, name):
    assert_is_sample(edited(shared_path, *RESAVED[name]))


def as_binary(file_format, ghost, cut=0):
    def edit(folder):
        substitute(rb"(?s)0 +num_ghost.*", f"{ghost}\n{file_format}\n".encode(), "fort.t*")(folder)
        for name, values in ("fort.b0002", Q), ("fort.a0002", AUX):
            ghosted = np.pad(values, [(0, 0), *[(ghost, ghost)] * 2], constant_values=-1)
            content = ghosted.astype("f4" if file_format == "binary32" else "f8").tobytes("F")
            (folder / name).write_bytes(content[cut:])

    return edit


@pytest.mark.parametrize("most", [5, 17, 1000])
@pytest.mark.parametrize(("file_format", "ghost"), [("binary", 0), ("binary32", 2)])
def test_fortran_clawpacks_binary_frames(shared_path, monkeypatch, file_format, ghost, most):
    monkeypatch.setattr(slabs, "_SLAB_VALUES", most)
    assert_is_sample(edited(shared_path, "ascii", as_binary(file_format, ghost)))


def without_aux_but_claiming_many(folder):
    substitute(rb"1( +num_aux)", rb"99999999\1", "fort.t*")(folder)
    (folder / "fort.a0002").unlink()


def never_written(file):
    del file["patch1/q"]
    file.create_dataset("patch1/q", (2, 40000, 40000), float, chunks=True)
    file["patch1"].attrs.update({"x.num_cells": 40000, "y.num_cells": 40000})


def with_damaged_strings(folder):
    # Serial PyClaw stores the names of the dimensions in this way.
    in_hdf5(lambda file: file["patch1"].attrs.update(dimensions=["x", "y"]))(folder)
    substitute(rb"(?s)(GCOL.{12}).{16}", rb"\g<1>" + bytes(16), "*.hdf")(folder)


REFUSED = {
    r"claw0002.hdf: its table of strings": ("hdf5", with_damaged_strings),
    r"fort.q0002: .*more than the frame has, from line 20": (
        "ascii",
        substitute(rb"3( +my)", rb"2\1", "fort.q*"),
    ),
    r"line 10 does not have 1 values": ("ascii", substitute(rb"2( +num_eqn)", rb"1\1", "fort.t*")),
    r"'1,50000000e\+00', not a number": ("ascii", substitute(rb"1\.5", b"1,5", "fort.q*")),
    r"fort.t0002: .*at time nan": ("ascii", substitute(rb"2.5\S+", b"nan", "fort.t*")),
    r"fort.t0002: .*'forestclaw'": ("ascii", substitute(b"ascii", b"forestclaw", "fort.t*")),
    r"fort.t0002: .*99,999,999 aux": ("ascii", without_aux_but_claiming_many),
    r"line 1 has over": ("ascii", substitute(rb"(?s).+", bytes(1 << 19), "fort.q*")),
    r"fort.pkl0002: .*LONG_BINPUT": ("ascii", substitute(rb"(?s).+", b"}r\0\0\0\x70.", "*.pkl*")),
    r"fort.b0002: it has 184 bytes": ("ascii", as_binary("binary64", 0, cut=8)),
    r"claw.ptc0002: .*more values": ("petsc", substitute(rb"\Z", bytes(8), "claw.ptc*")),
    r"/patch1/q does not hold all": ("hdf5", in_hdf5(never_written)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_false_frame_is_refused_on_all_ranks(shared_path, cause):
    with pytest.raises((OSError, ValueError), match=cause):
        edited(shared_path, *REFUSED[cause])


def test_no_format_leads_to_pyclaws_readers_which_unpickle(shared_path):
    class MakesFolder:
        def __reduce__(self):
            return Path.mkdir, (shared_path / "ran",)

    on_first(shutil.copytree, SAMPLES / "ascii", shared_path / "frame")
    on_first((shared_path / "frame" / "fort.pkl0002").write_bytes, pickle.dumps(MakesFolder()))
    for file_format in "netcdf", "forestclaw", "binary":
        with pytest.raises(ValueError, match="cannot"):
            parallel.Solution(2, path=shared_path / "frame", file_format=file_format)
    assert not (shared_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*/*")), ids=lambda path: path.name)
def test_an_altered_file_gives_a_frame_or_one_line_on_all_ranks(shared_path, sample):
    on_first(shutil.copytree, sample.parent, shared_path / "frame")
    refusals = 0
    for content in damaged(sample.read_bytes(), 60 if WORLD.size == 1 else 10, seed=WORLD.size):
        on_first((shared_path / "frame" / sample.name).write_bytes, content)
        message = None
        try:
            with memory_capped():
                state = parallel.Solution(2, path=shared_path / "frame").state
        except (ValueError, OSError) as error:
            message = str(error)
            assert message.startswith(f"cannot read {shared_path}") and "\n" not in message
            refusals += 1
        else:
            # These formats have no checksum on their values, so only the shape is certain.
            assert whole(state).shape == Q.shape
        assert len(set(WORLD.allgather(message))) == 1
    assert refusals

import errno
import resource
import shutil
import tracemalloc
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from support.damage import damaged, memory_capped
from support.grids import grid_arguments

import petsctorch as pt
from petsctorch.grid.labels import Axis, Labels
from petsctorch.io import netcdf, shared_file
from petsctorch.io.series import Series, load_last_frame

WORLD = MPI.COMM_WORLD
SAMPLES = Path(__file__).parents[2] / "samples"
# What the samples hold.
LABELS = Labels(("u", "ω"), (Axis(4, stretched=np.array([0.0, 1, 3, 7])), Axis(3, 2.0, 0.25)))
VALUES = np.arange(24).reshape(3, 4, 2) / 7


def on_first_rank(action):
    WORLD.Barrier()
    if WORLD.rank == 0:
        action()
    WORLD.Barrier()


def opened(path, **options):
    found = xarray.load_dataset(path, **options)
    WORLD.Barrier()
    return found


def holding(values):
    field = pt.Grid(values.shape[-2::-1]).field(values.shape[-1], dtype="f8")
    field.array = values[field.grid.slices]
    return field


@pytest.fixture
def path(shared_path):
    """A series with VALUES at t = 0.5, and twice those at t = 1.5."""
    on_first_rank(lambda: shutil.copy(SAMPLES / "series-1.nc", shared_path / "run.nc"))
    return shared_path / "run.nc"


@settings(max_examples=10)
@given(arguments=grid_arguments(WORLD.size), is_wide=st.booleans())
def test_the_netcdf_library_reads_what_any_partition_wrote(
    shared_path, monkeypatch, arguments, is_wide
):
    monkeypatch.setattr(shared_file, "_BLOCK_BYTES", 96)
    monkeypatch.setattr(netcdf, "_MOST_NARROW_BYTES", 0 if is_wide else 2**31)
    grid, path = pt.Grid(**arguments), shared_path / "run.nc"
    on_first_rank(lambda: path.write_bytes(b""))
    field, labels = grid.field(2, 1, dtype="f8"), Labels(("a", "x"), tuple(map(Axis, grid.sizes)))
    frames = np.random.default_rng(0).random((3, *grid.sizes[::-1], 2))
    for time, frame in enumerate(frames):
        field.array = frame[grid.slices]
        Series(path, labels, field, time).write(field, time)
    found = opened(path, engine="netcdf4" if is_wide else "scipy")
    assert found.a.dims == ("time", *("z", "y", "x_")[-grid.dim :])
    assert found.time.values.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(np.stack([found.a, found.x], axis=-1), frames)


def test_version_1_opens_whole_and_takes_more_frames(path):
    field = holding(0 * VALUES)
    assert load_last_frame(path, field, LABELS) == 1.5
    field.array *= 2
    Series(path, LABELS, field, 1.5).write(field, 2.0)
    found = opened(path)
    assert {name: found[name].values.tolist() for name in found.coords} == {
        "time": [0.5, 1.5, 2],
        "x": [0, 1, 3, 7],
        "y": [2, 2.25, 2.5],
    }
    np.testing.assert_array_equal(found.ω, [k * VALUES[..., 1] for k in (1, 2, 4)])


def test_a_checkpoint_is_a_dataset_too(shared_path):
    old = pt.load_checkpoint(SAMPLES / "checkpoint-1-stretched.h5")
    again = {n: getattr(old, n) for n in ("time", "components", "origin", "spacing", "coordinates")}
    grid = old.fields["state"].grid
    others = {"wave": grid.field(dtype="c8"), "depth": grid.field(dtype="f8")}
    others["q"] = grid.field(2, dtype="i2")
    pt.save_checkpoint(shared_path / "a.h5", old.fields | others, **again)
    found, frame = opened(shared_path / "a.h5"), opened(SAMPLES / "series-1.nc").isel(time=0)
    assert set(found) == {"u", "ω", "depth", "q.0", "q.1"}
    xarray.testing.assert_equal(found[["u", "ω"]], frame)
    xarray.testing.assert_equal(old.fields["state"].to_xarray(whole=True), frame.drop_vars("time"))
    assert "0.0 1.0 3.0 7.0" in (shared_path / "a.xdmf").read_text()


@pytest.mark.parametrize(
    ("start", "factor", "times"),
    [(0.5, 1, [0.5, 1.2]), (0.5, 3, [1.2]), (1.0, 3, [0.5, 1.2]), (0.0, 1, [1.2])],
    ids=["restart", "other values", "between frames", "from the start"],
)
def test_a_run_replaces_the_frames_that_it_repeats(path, start, factor, times):
    intact, field = path.read_bytes(), holding(factor * VALUES)
    series = Series(path, LABELS, field, start)
    assert path.read_bytes() == intact  # A solve that fails at once loses nothing.
    series.write(holding(5 * VALUES), 1.2)
    found = opened(path)
    assert found.time.values.tolist() == times
    np.testing.assert_array_equal(found.u, [k * VALUES[..., 0] for k in (1, 5)[-len(times) :]])


def test_attributes_that_a_user_adds_stay(path):
    def annotate():
        with netCDF4.Dataset(path, "a") as file:
            file["u"].units, file.history = "mol", "so long that the values move" * 300

    on_first_rank(annotate)
    field = holding(VALUES)
    Series(path, LABELS, field, 1.5).write(field, 2.0)
    found = opened(path)
    assert found.u.units == "mol"
    np.testing.assert_array_equal(found.u, [k * VALUES[..., 0] for k in (1, 2, 1)])


def test_another_models_file_is_left_alone(path):
    intact, field = path.read_bytes(), holding(VALUES)
    version = intact.index(b"version") + 19
    for content, labels, message in [
        (intact, Labels(("u", "v"), LABELS.axes), r"holds \['u', 'ω'\] on \(4, 3\) points, but"),
        (intact, Labels(LABELS.names, (Axis(4), LABELS.axes[1])), "other points along x"),
        (intact, Labels(("u", "a/b"), LABELS.axes), "cannot name a variable 'a/b'"),
        (intact[:-1], LABELS, "is cut short"),
        (intact[:version] + b"\2" + intact[version + 1 :], LABELS, "has series format 2"),
        (intact.replace(b"petsctorch", b"other tool"), LABELS, "no petsctorch series; remove it"),
        (b"x,y\n1,2\n", LABELS, "no petsctorch series"),
    ]:
        on_first_rank(lambda: path.write_bytes(content))  # noqa: B023
        with pytest.raises(ValueError, match=message):
            Series(path, labels, field, 0.0)
        assert path.read_bytes() == content


@pytest.mark.skipif(WORLD.size > 1, reason="rank 0 alone reads the header")
def test_a_damaged_header_is_refused_or_harmless(path):
    intact, field = path.read_bytes(), holding(VALUES)
    for content in damaged(intact[:400], 150):
        path.write_bytes(content + intact[len(content) :])
        try:
            with memory_capped():
                load_last_frame(path, field, LABELS)
                Series(path, LABELS, field, 1.5)
        except ValueError as error:
            assert "run.nc" in str(error)


def test_two_runs_on_one_file_are_noticed(path):
    field = holding(VALUES)
    first, second = (Series(path, LABELS, field, 1.5) for _ in range(2))
    first.write(field, 2.0)
    with pytest.raises(OSError, match="another program has changed"):
        second.write(field, 3.0)


def test_a_full_disk_keeps_the_frames_so_far(path):
    field, limits = holding(VALUES), resource.getrlimit(resource.RLIMIT_FSIZE)
    series, room = Series(path, LABELS, field, 1.5), path.stat().st_size + 50
    WORLD.Barrier()
    with pytest.raises(OSError, match=r"cannot write .*run\.nc: File too large") as raised:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            series.write(field, 2.0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert opened(path).time.values.tolist() == [0.5, 1.5]


def test_no_rank_copies_even_its_own_part(shared_path):
    field = pt.Grid(600_000 * WORLD.size).field(2, dtype="f8")  # In 1D an axis is a frame's size.
    labels = Labels(("u", "v"), (Axis(*field.grid.sizes),))
    tracemalloc.start()
    for _ in range(2):
        Series(shared_path / "big.nc", labels, field, 0.0).write(field, 0.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.4 * field.nbytes

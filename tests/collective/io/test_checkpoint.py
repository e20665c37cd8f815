import errno
import json
import resource
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from support.damage import damaged, memory_capped
from support.grids import grid_arguments, numbered

import petsctorch as pt
from petsctorch.io import hdf5, parts, shared_file

WORLD = MPI.COMM_WORLD


@pytest.fixture
def saved(shared_path):
    """A checkpoint of one numbered field, and that field."""
    field = pt.Grid((7, 5)).field(2, 1, dtype="f8")
    field.array = numbered(field.grid, 2)
    pt.save_checkpoint(shared_path / "state.h5", {"q": field}, time=0.1)
    return shared_path / "state.h5", field


def on_first_rank(action):
    WORLD.Barrier()
    if WORLD.rank == 0:
        action()
    WORLD.Barrier()


@given(arguments=grid_arguments(WORLD.size), dof=st.integers(1, 3), data=st.data())
def test_any_bits_come_back_on_any_partition(shared_path, monkeypatch, arguments, dof, data):
    monkeypatch.setattr(parts, "_PIECE_BYTES", data.draw(st.sampled_from([16, 100, 10**6])))
    monkeypatch.setattr(shared_file, "_BLOCK_BYTES", data.draw(st.sampled_from([32, 96, 2**20])))
    dtype = np.dtype(data.draw(st.sampled_from(["f8", "f4", "c16", "i2"])))
    grid = pt.Grid(**arguments)
    shape = (*grid.sizes[::-1], dof)
    whole = np.frombuffer(np.random.default_rng(0).bytes(np.prod(shape) * dtype.itemsize), dtype)
    whole = whole.reshape(shape)
    field = grid.field(dof, 1, dtype=dtype)
    field.array = whole[grid.slices]
    path = shared_path / "state.h5"
    pt.save_checkpoint(path, {"q": field})

    with h5py.File(path, locking=False) as file:
        for component in range(dof):
            dataset, values = file[f"fields/q/{component}"], whole[..., component].tobytes()
            assert dataset[...].tobytes() == values
            words = np.frombuffer(values, f"<u{min(4, dtype.itemsize)}").tolist()
            assert dataset.attrs["checksum"] == sum(w * (2 * i + 1) for i, w in enumerate(words))
    alone = pt.load_checkpoint(path, comm=MPI.COMM_SELF).fields["q"]
    assert alone.array.tobytes() == whole.tobytes()
    assert (alone.grid.periodic, alone.ghost) == (grid.periodic, 1)

    on_first_rank(lambda: pt.save_checkpoint(path, {"q": alone}))
    again = grid.field(dof, dtype=dtype)
    pt.load_checkpoint(path, {"q": again})
    assert again.array.tobytes() == field.array.tobytes()


def test_names_metadata_and_xdmf(shared_path):
    grid = pt.Grid((6, 4))
    fields = {"<q> & é": grid.field(2, dtype="f8"), "depth": grid.field(dtype="f4")}
    path = shared_path / "a run.h5"
    options = {"time": 1 / 3, "origin": (1.0, 2.0), "spacing": (0.5, 0.25)}
    metadata = {"step": np.int64(7), "dt": 0.1, "rates": np.arange(2.0)}
    pt.save_checkpoint(path, fields, metadata=metadata, components={"<q> & é": "uv"}, **options)
    found = pt.load_checkpoint(path)
    assert list(found.fields) == list(fields)
    assert found.metadata == {"step": 7, "dt": 0.1, "rates": [0.0, 1.0]}
    assert found.components == {"<q> & é": ["u", "v"], "depth": ["0"]}
    assert {name: getattr(found, name) for name in options} == options

    xdmf = ElementTree.parse(shared_path / "a run.xdmf")
    assert xdmf.find(".//Topology").get("Dimensions") == "1 4 6"
    assert [item.text for item in xdmf.find(".//Geometry")] == ["0 2.0 1.0", "1 0.25 0.5"]
    assert {a.get("Name"): (a[0].text, a[0].get("Precision")) for a in xdmf.iter("Attribute")} == {
        "<q> & é.u": ("a run.h5:/fields/<q> & é/u", "8"),
        "<q> & é.v": ("a run.h5:/fields/<q> & é/v", "8"),
        "depth": ("a run.h5:/fields/depth/0", "4"),
    }


def test_no_rank_copies_even_its_own_part(shared_path):
    field = pt.Grid((128, 128, 40 * WORLD.size)).field(2, 1)
    tracemalloc.start()
    pt.save_checkpoint(shared_path / "big.h5", {"q": field})
    pt.load_checkpoint(shared_path / "big.h5", {"q": field})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.4 * field.nbytes


def write_calls():
    counts = dict(
        line.split(": ") for line in Path("/proc/thread-self/io").read_text().splitlines()
    )
    return int(counts["syscw"])


def test_short_rows_go_out_in_large_blocks_and_no_page_has_two_writers(shared_path, monkeypatch):
    grid = pt.Grid((48 * WORLD.size, 96, 50), proc_sizes=(WORLD.size, 1, 1))
    field, pages, write = grid.field(3, dtype="f8"), set(), shared_file._File.write

    def noting_pages(file, place, block):
        pages.update(range(place >> 16, 1 + (place + len(block) - 1 >> 16)))
        write(file, place, block)

    monkeypatch.setattr(shared_file._File, "write", noting_pages)
    before = write_calls()
    pt.save_checkpoint(shared_path / "rows.h5", {"q": field})
    assert write_calls() - before < 60  # For 14,400 rows.
    assert pages and WORLD.allreduce(len(pages)) == len(set().union(*WORLD.allgather(pages)))


@pytest.mark.parametrize("place", [-8, 100], ids=["values", "header"])
def test_a_write_that_was_undone_never_replaces_the_last_checkpoint(saved, monkeypatch, place):
    path, field = saved
    intact = path.read_bytes()

    def with_stale_bytes(partial, comm, arrays):
        def undo():  # As another node's cached page would.
            content = bytearray(partial.read_bytes())
            start = place if place > 0 else arrays[1][0] + 35 * 8 + place
            content[start : start + 8] = b"outdated"
            partial.write_bytes(content)

        shared_file.write_arrays(partial, comm, arrays)
        on_first_rank(undo)

    monkeypatch.setattr(hdf5, "write_arrays", with_stale_bytes)
    with pytest.raises(OSError, match=r"cannot write .*state\.h5: what was written does not read"):
        pt.save_checkpoint(path, {"q": field})
    WORLD.Barrier()
    assert path.read_bytes() == intact
    assert sorted(file.name for file in path.parent.iterdir()) == ["state.h5", "state.xdmf"]


def test_a_colon_in_the_path_names_no_file_system(saved):
    path, field = saved
    path, before = path.parent / "12:00" / "nfs:a.h5", Path.cwd()
    on_first_rank(path.parent.mkdir)
    pt.save_checkpoint(path, {"q": field})
    np.testing.assert_array_equal(pt.load_checkpoint(path).fields["q"].array, field.array)
    assert Path.cwd() == before


def test_a_damaged_file_is_refused_or_harmless(saved):
    path, field = saved
    intact = path.read_bytes()
    expected = field.array.copy()
    value = intact.index(np.float64(70).tobytes())
    refused = [b"", intact[:100], intact[:-1], b"x,y\n1,2\n"]
    refused.append(intact[:value] + b"\1" + intact[value + 1 :])
    for number, content in enumerate([*refused, *damaged(intact, 150 // WORLD.size**2)]):
        on_first_rank(lambda: path.write_bytes(content))  # noqa: B023
        field.array = -1
        try:
            with memory_capped():
                assert pt.load_checkpoint(path, {"q": field}).time == 0.1
        except (OSError, ValueError) as error:
            assert "state.h5" in str(error) and "\n" not in str(error)
            assert (field.array == -1).all()
        else:
            assert number > 4, "only padding may change unnoticed"
            np.testing.assert_array_equal(field.array, expected)


def edit_header(file, **changes):
    file.attrs["header"] = json.dumps(json.loads(file.attrs["header"]) | changes)


def edit_field(file, **changes):
    field = json.loads(file.attrs["header"])["fields"]["q"]
    edit_header(file, fields={"q": field | changes})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file: file.attrs.modify("version", 2), "has checkpoint format 2"),
        (lambda file: file.attrs.pop("format"), "not a petsctorch checkpoint"),
        (lambda file: file.attrs.update(header="[1]"), "damaged header"),
        (lambda file: edit_header(file, sizes=[40000, 40000]), "does not match its header"),
        (lambda file: file.pop("fields/q/1"), "damaged"),
        (lambda file: file["fields/q/1"].attrs.update(checksum="none"), "does not match its"),
        (lambda file: edit_header(file, metadata=[1]), "metadata must be a dictionary"),
        (lambda file: edit_header(file, time=10**400), "damaged header"),
        (lambda file: edit_field(file, ghost=30000), "ghost width 30000 is too wide"),
        (lambda file: edit_field(file, components=[]), "has the components"),
        (lambda file: edit_field(file, stencil="round"), r"fields of .*state\.h5: .*'round'"),
    ],
)
def test_an_edited_file_is_refused(saved, edit, message):
    def apply():
        with h5py.File(saved[0], "r+") as file:
            edit(file)

    on_first_rank(apply)
    with memory_capped(), pytest.raises((OSError, ValueError), match=message):
        pt.load_checkpoint(saved[0])


def test_a_compressed_big_endian_copy_loads(saved):
    path, field = saved

    def repack():
        with h5py.File(path, "r+") as file:
            old = file.pop("fields/q/0")
            new = file.create_dataset("fields/q/0", data=old[...], dtype=">f8", compression="gzip")
            new.attrs.update(old.attrs)
            file.attrs.update({name: file.attrs[name].decode() for name in ("format", "header")})

    on_first_rank(repack)
    np.testing.assert_array_equal(pt.load_checkpoint(path).fields["q"].array, field.array)


def test_version_1_still_loads():
    found = pt.load_checkpoint(Path(__file__).parents[2] / "samples" / "checkpoint-1.h5")
    state, points = found.fields["state"], np.arange(12).reshape(3, 4, 1)
    expected = {
        "state": np.arange(24).reshape(3, 4, 2) / 7,
        "mask": -points.astype("i2"),
        "wave": (points * (1 + 2j)).astype("c8"),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(
            found.fields[name].array, values[state.grid.slices], strict=True
        )
    assert (state.grid.periodic, state.ghost, state.stencil) == ((True, False), 1, "star")
    assert (found.time, found.origin, found.spacing) == (0.1, (1, 2), (0.5, 0.25))
    assert (found.metadata, found.components["state"]) == ({"step": 30, "name": "é"}, ["u", "v"])


def test_a_file_that_the_program_has_open_loads(saved):
    with h5py.File(saved[0]):
        assert pt.load_checkpoint(saved[0]).time == 0.1


def test_fields_that_do_not_fit_are_refused(saved):
    path, field = saved
    for fields, message in [
        ({"p": field}, r"no field 'p', only \['q'\]"),
        ({"q": field.grid.field(3)}, "dof 2 in .* but 3 here"),
        ({"q": field.grid.field(2, dtype="f4")}, "dtype float64 in .* but float32 here"),
        ({"q": pt.Grid((5, 7)).field(2)}, r"sizes \(7, 5\) in .* but \(5, 7\) here"),
    ]:
        with pytest.raises(ValueError, match=message):
            pt.load_checkpoint(path, fields)
    with pytest.raises(FileNotFoundError, match="it is missing"):
        pt.load_checkpoint(path.with_name("other.h5"))


def test_bad_arguments_leave_the_last_checkpoint(saved):
    path, field = saved
    intact = path.read_bytes()
    for changes, message in [
        ({"fields": field}, "must map names to Fields"),
        ({"fields": {"a/b": field}}, "cannot name a field"),
        ({"fields": {"q": field, "p": pt.Grid(9).field()}}, "one grid"),
        ({"components": {"q": ["u"]}}, "1 names for 'q'"),
        ({"components": {"q": ["u", "u"]}}, "repeat a name"),
        ({"metadata": {"f": print}}, "JSON's types"),
        ({"metadata": {"f": "x" * 2**20}}, "the limit is"),
        ({"spacing": (1,)}, "spacing must have 2"),
        ({"path": path.with_suffix(".xdmf")}, "name of the XDMF file"),
        ({"path": path.parent / "no" / "x.h5"}, "there is no folder"),
        ({"path": path.parent}, "it is a folder"),
        ({"path": "/dev/null"}, "needs a regular file"),
        ({"path": path.with_name("x" * 252 + ".h5")}, r"x\.xdmf: File name too long"),
    ]:
        with pytest.raises((OSError, TypeError, ValueError), match=message):
            pt.save_checkpoint(**{"path": path, "fields": {"q": field}} | changes)
    assert path.read_bytes() == intact


@contextmanager
def room_for(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes or limits[0], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("rank", "room"), [(0, 50), (0, 20_000), (WORLD.size - 1, 20_000)])
def test_a_disk_that_fills_on_one_rank_fails_on_all_and_loses_nothing(saved, rank, room):
    path, _ = saved
    intact = path.read_bytes()
    field = pt.Grid((400, 400 * WORLD.size)).field()  # A block for each rank to write.
    with pytest.raises(OSError, match=r"cannot write .*state\.h5: File too large") as raised:  # noqa: SIM117
        with room_for(room if WORLD.rank == rank else None):
            pt.save_checkpoint(path, {"q": field})
    assert raised.value.errno == errno.EFBIG
    WORLD.Barrier()
    assert path.read_bytes() == intact
    assert sorted(file.name for file in path.parent.iterdir()) == ["state.h5", "state.xdmf"]


def test_numbered_checkpoints_each_get_their_own_xdmf(comm, shared_path):
    fields = {"q": pt.Grid(6).field()}
    pt.save_checkpoint(shared_path / "run.0001", fields)
    assert (shared_path / "run.0001.xdmf").exists()
    with pytest.raises(TypeError, match="spacing must list a number for each axis"):
        pt.save_checkpoint(shared_path / "run.0002", fields, spacing=0.1)
    with pytest.raises(TypeError, match="proc_sizes must list"):
        pt.Grid(6, proc_sizes=comm.size)

import io
import math
import sys

import numpy as np
import pytest
import torch
import xarray
from support.build import needs_real_petsc

import petsctorch as pt
from petsctorch.runtime import progress

pytestmark = needs_real_petsc
CELLS = 12
DECAY = 0.01 * (2 * CELLS * math.sin(math.pi / CELLS)) ** 2


def wave():
    """The first species is sin 2πx exp(-DECAY t) on this grid."""
    return pt.ReactionDiffusion(
        pt.Grid((CELLS, 5), periodic=(True, False)),
        None,
        species=("u", "v"),
        diffusion=(0.01, 0.0),
        initial=lambda x: torch.stack([torch.sin(2 * math.pi * x[..., 0]), x[..., 1]], dim=-1),
    )


def opened(path, comm):
    found = xarray.load_dataset(path)
    comm.Barrier()
    return found


@pytest.mark.two_or_three
def test_frames_are_the_solution_at_their_times_across_a_restart(shared_path, comm):
    path, times, model = shared_path / "run.nc", [0.1 * k for k in range(8)], wave()
    with pytest.warns(UserWarning, match="go up to 0.7, but this solve ends at 0.3"):
        model.solve(0.3, output=path, output_times=times)
    model.save(shared_path / "early.h5")
    model.solve(0.55, output=path)
    assert opened(path, comm).time.values.tolist() == [0, 0.1, 0.2, 0.3, 0.55]

    model = wave()
    model.restore(shared_path / "early.h5")
    model.solve(0.7, output=path, output_times=times)
    found = opened(path, comm)
    assert found.u.dims == ("time", "y", "x")
    np.testing.assert_allclose(found.time, times, rtol=1e-15)
    assert abs(found.u - np.sin(2 * np.pi * found.x) * np.exp(-DECAY * found.time)).max() < 1e-5
    assert abs(found.v - found.y).max() < 1e-14

    model = wave()
    model.restore(path)
    xarray.testing.assert_equal(model.to_xarray(whole=True), found.isel(time=-1))


def test_a_solve_that_ends_early_keeps_its_frames(shared_path, comm):
    def fail(model):
        assert model.time < 0.25, "on purpose"

    with pytest.raises(AssertionError, match="on purpose"):
        wave().solve(1.0, output=shared_path / "a.nc", output_times=(0.1, 0.2, 0.3), on_step=fail)
    assert opened(shared_path / "a.nc", comm).time.values.tolist() == [0.1, 0.2]
    model = wave()
    model.solve(1.0, output=shared_path / "a.nc", on_step=lambda model: True)
    assert opened(shared_path / "a.nc", comm).time.values.tolist() == [0, model.time]


def test_bad_output_is_refused_before_the_solve(shared_path):
    model = wave()
    for arguments, message in [
        ({"output": shared_path / "run.h5"}, r"must end in \.nc"),
        ({"output": shared_path / "no" / "run.nc"}, "there is no folder"),
        ({"output": 3}, "the name of a file, not 3"),
        ({"output_times": [0.5]}, "needs a file to write to"),
        ({"output": shared_path / "run.nc", "output_times": [math.nan]}, "must be finite"),
    ]:
        with pytest.raises((OSError, TypeError, ValueError), match=message):
            model.solve(1.0, **arguments)
    for name, kind in [("a.vti", "VTK"), ("a.NPZ", "NumPy"), ("run.nc", "netCDF")]:
        with pytest.raises(ValueError, match=f"is named as {kind}, but a checkpoint is HDF5"):
            model.save(shared_path / name)
    assert model.time == 0 and not list(shared_path.iterdir())


@pytest.mark.two_or_three
def test_the_state_by_name_as_an_array_and_as_a_figure(comm):
    model = wave()
    state, y = model.state, model.coordinates()[..., 1].numpy()
    state["u"] = 3 * state["v"]
    state["u"] += 1
    assert np.shares_memory(np.asarray(state), state.array)
    assert not np.shares_memory(np.array(state), state.array)
    np.testing.assert_array_equal(state.copy(), np.stack([3 * y + 1, y], axis=-1))
    with pytest.raises(KeyError, match=r"no component 'w', only \['u', 'v'\]"):
        state["w"]
    for own in (state.copy().to_xarray(), model.to_xarray()):
        assert own.u.shape == model.grid.shape and (own.v == own.y).all()

    figure = model.plot()
    assert (figure is None) == (comm.rank > 0)
    if figure is not None:
        drawn = figure.axes[1].collections[0].get_array()
        np.testing.assert_allclose(drawn[:, -1], (np.arange(5) + 0.5) / 5)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "patience", "asked", "shown"),
    [
        (Terminal, 0, None, "100%"),
        (Terminal, 1e9, None, ""),
        (Terminal, 0, False, ""),
        (io.StringIO, 0, None, ""),
        (io.StringIO, 0, True, "t = 0.01 of 0.01"),
    ],
)
def test_progress(monkeypatch, comm, stream, patience, asked, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", patience)
    monkeypatch.setenv("TERM", "xterm")
    wave().solve(0.01, dt=0.01, progress=asked)
    text = sys.stderr.getvalue()
    assert shown in text if shown and comm.rank == 0 else not text

"""PyClaw's HDF5 format: a group for each patch. It needs no MPI build of h5py."""

import warnings
from typing import Any

import h5py
import numpy as np

from petsctorch.claw.fileio import metadata
from petsctorch.claw.fileio.frame import Frame, reading
from petsctorch.claw.fileio.team import Header, Team, dimension
from petsctorch.claw.state import State
from petsctorch.runtime.atomic import replacing

PREFIX = "claw"
MARKER = "{prefix}{number}.hdf"

# PyClaw stores no problem_data. Its reader passes over this attribute of the root group.
_METADATA = "petsctorch.metadata.v1"
_LARGEST_ATTRIBUTE = 60_000
# Datasets are in C order, so slabs across x are the ones that lie together.
_X = 0


def write(team: Team, frame: Frame) -> None:
    """Write the file that serial PyClaw would. Options go to h5py's `create_dataset`."""
    arrays = {"q": frame.main} | ({"aux": "aux"} if frame.with_aux else {})
    options = {key: value for key, value in frame.options.items() if key != "format"}
    # Through a Python file, a full disk is an OSError. HDF5's own driver may fail only at exit.
    with (
        replacing(frame.path(MARKER)) as partial,
        open(partial, "w+b") as raw,
        h5py.File(raw, "w") as file,
    ):
        described = metadata.dumps(metadata.describe(team.states[0]))
        if len(described) <= _LARGEST_ATTRIBUTE:
            file.attrs[_METADATA] = np.void(described)
        else:
            warnings.warn("problem_data is too large to be saved in an HDF5 frame", stacklevel=1)
        for state in team.states:
            group = file.create_group(f"patch{state.patch.patch_index}")
            group.attrs.update(_attributes(state, frame.main))
            for stored_as, name in arrays.items():
                shape = (len(state.for_reading(name)), *state.patch.num_cells_global)
                dataset = group.create_dataset(stored_as, shape, **{"dtype": float} | options)
                for box, slab in team.slabs_of(state, name, _X):
                    dataset[:, slice(*box[_X])] = slab


def _attributes(state: State, main: str) -> dict[str, Any]:
    patch = state.patch
    attributes = {
        "t": state.t,
        "num_eqn": len(state.for_reading(main)),
        "num_aux": state.num_aux,
        "patch_index": patch.patch_index,
        "level": patch.level,
        "dimensions": [dim.name.encode() for dim in patch.dimensions],
    }
    for dim in patch.dimensions:
        for name in ("num_cells", "lower", "delta", "upper", "units"):
            if getattr(dim, name) is not None:
                attributes[f"{dim.name}.{name}"] = getattr(dim, name)
    return attributes


def read(team: Team, frame: Frame) -> None:
    """Read a frame, with aux from frame 0 if it has none of its own."""
    with reading(path := frame.path(MARKER)), h5py.File(path) as file:
        stored = file.attrs.get(_METADATA)
        described = {} if stored is None else metadata.loads(stored.tobytes())[0]
        if not len(file):
            raise ValueError("it holds no patch")
        for group in file.values():
            header = _header(group.attrs, described)
            _require_shape(group["q"], header.num_eqn, [d.num_cells for d in header.dimensions])
            _fill(team, team.add_state(header), "q", group["q"])
    unfilled = [state for state in team.states if state.num_aux]
    for path in frame.aux_paths(MARKER):
        with reading(path), h5py.File(path) as file:
            for state in list(unfilled):
                if (dataset := file.get(f"patch{state.patch.patch_index}/aux")) is not None:
                    _require_shape(dataset, state.num_aux, state.patch.num_cells_global)
                    _fill(team, state, "aux", dataset)
                    unfilled.remove(state)


def _header(attributes: h5py.AttributeManager, described: dict[str, Any]) -> Header:
    dimensions = []
    for name in np.array(attributes["dimensions"]).astype(str).tolist():
        extent = (attributes[f"{name}.{part}"] for part in ("lower", "upper", "num_cells"))
        dimensions.append(dimension(name, *extent))
        dimensions[-1].units = attributes.get(f"{name}.units")
    counts = (int(attributes[name]) for name in ("num_eqn", "num_aux", "level", "patch_index"))
    num_eqn, num_aux, level, index = counts
    return Header(dimensions, float(attributes["t"]), num_eqn, num_aux, level, index, described)


def _require_shape(dataset: h5py.Dataset, values: int, cells: list[int]) -> None:
    if dataset.shape != (values, *cells):
        raise ValueError(f"{dataset.name} has shape {dataset.shape}, not {(values, *cells)}")


def _fill(team: Team, state: State, name: str, dataset: h5py.Dataset) -> None:
    team.fill(state, name, lambda box: dataset[:, slice(*box[_X])].astype(float, copy=False), _X)

"""PyClaw's HDF5 format: a group for each patch. It needs no MPI build of h5py."""

import contextlib
from typing import Any

import h5py
import numpy as np

from petsctorch.claw.fileio import metadata
from petsctorch.claw.fileio.frame import Frame, reading
from petsctorch.claw.fileio.team import Header, Team, dimension
from petsctorch.claw.slabs import in_whole
from petsctorch.claw.state import State, stored
from petsctorch.io.hdf5 import CHECKSUMMED, holds_values, open_hdf5
from petsctorch.runtime.atomic import replacing

PREFIX = "claw"
MARKER = "{prefix}{number}.hdf"

# PyClaw stores no problem_data. Its reader passes over this attribute of the root group.
_METADATA = "petsctorch.metadata"


def write(team: Team, frame: Frame) -> None:
    """Write the file that serial PyClaw would. Options go to h5py's `create_dataset`."""
    arrays = {"q": frame.main} | ({"aux": "aux"} if frame.with_aux else {})
    options = {key: value for key, value in frame.options.items() if key != "format"}
    # Through a Python file, a full disk is an OSError. HDF5's own driver may fail only at exit.
    with (
        replacing(frame.path(MARKER)) as partial,
        open(partial, "w+b") as raw,
        h5py.File(raw, "w", libver=CHECKSUMMED) as file,
    ):
        file.attrs[_METADATA] = np.void(metadata.dumps(metadata.describe(team.states[0])))
        for state in team.states:
            group = file.create_group(f"patch{state.patch.patch_index}")
            group.attrs.update(_attributes(state, frame.main))
            for stored_as, name in arrays.items():
                shape = (len(stored(state, name)), *state.patch.num_cells_global)
                dataset = group.create_dataset(stored_as, shape, **{"dtype": float} | options)
                for box, slab in team.slabs_of(state, name, "C"):
                    dataset[in_whole(box)] = slab


def _attributes(state: State, main: str) -> dict[str, Any]:
    patch = state.patch
    attributes = {
        "t": state.t,
        "num_eqn": len(stored(state, main)),
        "num_aux": state.num_aux,
        "patch_index": patch.patch_index,
        "level": patch.level,
        # Of fixed length, so that HDF5's checksums cover them.
        "dimensions": np.array([dim.name.encode() for dim in patch.dimensions]),
    }
    for dim in patch.dimensions:
        for name in ("num_cells", "lower", "delta", "upper", "units"):
            if getattr(dim, name) is not None:
                attributes[f"{dim.name}.{name}"] = getattr(dim, name)
    return attributes


def read(team: Team, frame: Frame) -> None:
    """Read a frame, with aux from frame 0 if it has none of its own."""
    with contextlib.ExitStack() as opened:
        with reading(path := frame.path(MARKER)):
            file = opened.enter_context(open_hdf5(path))
            # Not `get`, which takes a damaged attribute for an absent one.
            is_ours = _METADATA in file.attrs
            described = metadata.loads(file.attrs[_METADATA].tobytes())[0] if is_ours else {}
            groups = [file[name] for name in file if name.startswith("patch")]
            if not groups:
                raise ValueError("it holds no patch")
            patches = [(_header(group.attrs, described), group) for group in groups]
        for header, group in sorted(patches, key=lambda patch: patch[0].patch_index):
            with reading(path):
                sources = {"q": (path, _checked(group["q"], header.num_eqn, header))}
            for aux_path in frame.aux_paths(MARKER) if header.num_aux else ():
                with reading(aux_path):
                    holder = opened.enter_context(open_hdf5(aux_path))
                    if (name := f"{group.name}/aux") in holder:
                        sources["aux"] = aux_path, _checked(holder[name], header.num_aux, header)
                        break
            with reading(path):
                if "aux" not in sources:
                    header.check_unset_aux()
                state = team.add_state(header)
            for name, (source, dataset) in sources.items():
                with reading(source):
                    _fill(team, state, name, dataset)


def _header(attributes: h5py.AttributeManager, described: dict[str, Any]) -> Header:
    dimensions = []
    for name in np.char.decode(np.array(attributes["dimensions"], "S")).tolist():
        extent = (attributes[f"{name}.{part}"] for part in ("lower", "upper", "num_cells"))
        dimensions.append(dimension(name, *extent))
        dimensions[-1].units = attributes.get(f"{name}.units")
    counts = (int(attributes[name]) for name in ("num_eqn", "num_aux", "level", "patch_index"))
    num_eqn, num_aux, level, index = counts
    return Header(dimensions, float(attributes["t"]), num_eqn, num_aux, level, index, described)


def _checked(dataset: h5py.Dataset, values: int, header: Header) -> h5py.Dataset:
    shape = (values, *header.cells)
    if not (holds_values(dataset, shape) and dataset.dtype.kind in "iuf"):
        raise ValueError(f"{dataset.name} does not hold all of a real array of shape {shape}")
    return dataset


def _fill(team: Team, state: State, name: str, dataset: h5py.Dataset) -> None:
    team.fill(state, name, lambda box: dataset[in_whole(box)].astype(float, copy=False), "C")

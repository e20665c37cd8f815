"""PetClaw's format: PETSc binary Vecs in natural order in claw.ptc, described by claw.pkl."""

import math
import operator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from petsc4py import PETSc

from petsctorch.claw.fileio import metadata
from petsctorch.claw.fileio.frame import Frame, reading
from petsctorch.claw.fileio.team import Header, Team, dimension
from petsctorch.claw.slabs import box_shape
from petsctorch.claw.state import State, stored
from petsctorch.io.petsc_binary import REAL, real_vectors, write_vector
from petsctorch.io.stored import VectorStream
from petsctorch.runtime.atomic import replacing

PREFIX = "claw"
MARKER = _VALUES = "{prefix}.ptc{number}"
_AUX, _METADATA = "{prefix}_aux.ptc{number}", "{prefix}.pkl{number}"


def write(team: Team, frame: Frame) -> None:
    """Write what PetClaw would with a binary viewer, with no Vec or DMDA built."""
    if (viewer := frame.options.get("format", "binary")) != "binary":
        raise ValueError(
            f"the petsc format is written in binary, not as {viewer!r}; "
            f"set output_format to ascii, hdf5 or vtk for those"
        )
    arrays = {_VALUES: frame.main} | ({_AUX: "aux"} if frame.with_aux else {})
    for path in map(frame.path, [*arrays, _METADATA]):
        if not frame.options.get("clobber", True) and path.exists():
            raise FileExistsError(f"{path} exists, and the option clobber is false")
    index = np.dtype(PETSc.IntType)
    for pattern, name in arrays.items():
        with replacing(frame.path(pattern)) as partial, open(partial, "wb") as file:
            for state in team.states:
                pieces = (slab.ravel("F") for _, slab in team.slabs_of(state, name))
                write_vector(file, VectorStream(_length(state, name), REAL, index, pieces))
    described = metadata.describe_frame(team.states, frame.main, frame.with_aux)
    patches = [
        {
            "patch_index": patch.patch_index,
            "level": patch.level,
            "names": patch.name,
            "lower": patch.lower_global,
            # PetClaw works this out from delta, which can change the last bit of the spacing.
            "upper": patch.upper_global,
            "num_cells": patch.num_cells_global,
            "delta": patch.delta,
        }
        for patch in (state.patch for state in team.states)
    ]
    with replacing(frame.path(_METADATA)) as partial:
        partial.write_bytes(metadata.dumps(described | {"file_format": "binary"}, *patches))


def _length(state: State, name: str) -> int:
    return len(stored(state, name)) * math.prod(state.patch.num_cells_global)


def read(team: Team, frame: Frame) -> None:
    """Read a frame from a PETSc of either index width, with aux from frame 0 if need be."""
    with reading(path := frame.path(_METADATA)):
        described, *patches = metadata.loads(path.read_bytes())
        if not 0 < len(patches) == described["nstates"]:
            raise ValueError(f"it describes {len(patches)} of {described['nstates']} patches")
        headers = [_header(described, patch) for patch in patches]
        aux_paths = frame.aux_paths(_AUX)[: bool(headers[0].num_aux)]
        if not aux_paths:
            headers[0].check_unset_aux()
    files = dict(zip(("q", "aux"), [frame.path(_VALUES), *aux_paths], strict=False))
    # All sizes are borne out before any memory is claimed for them.
    starts = {name: _find_values(path, headers, name) for name, path in files.items()}
    with reading(files["q"]):
        states = [team.add_state(header) for header in headers]
    for name, path in files.items():
        with reading(path), open(path, "rb") as file:
            for state, start in zip(states, starts[name], strict=True):
                file.seek(start)
                _fill(team, state, name, file)


def _header(described: dict[str, Any], patch: dict[str, Any]) -> Header:
    lowers, cells = patch["lower"], patch["num_cells"]
    uppers = patch.get("upper", np.add(lowers, np.multiply(cells, patch["delta"])))
    dimensions = [
        dimension(*axis) for axis in zip(patch["names"], lowers, uppers, cells, strict=True)
    ]
    counts = described["num_eqn"], described["num_aux"], patch["level"], patch.get("patch_index", 1)
    num_eqn, num_aux, level, index = map(operator.index, counts)
    return Header(dimensions, float(described["t"]), num_eqn, num_aux, level, index, described)


def _find_values(path: Path, headers: list[Header], name: str) -> list[int]:
    """Return where each patch's values start."""
    lengths = [(h.num_eqn if name == "q" else h.num_aux) * math.prod(h.cells) for h in headers]
    with reading(path), open(path, "rb") as file:
        return real_vectors(file, lengths)


def _fill(team: Team, state: State, name: str, file: BinaryIO) -> None:
    values = len(stored(state, name))
    team.fill(state, name, lambda box: np.fromfile(file, REAL, math.prod(box_shape(values, box))))

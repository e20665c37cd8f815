"""Clawpack's text format: fort.t, fort.q and fort.a, with PyClaw's fort.pkl."""

import math
import os
import re
from pathlib import Path
from typing import TextIO

import numpy as np
from clawpack.pyclaw import Dimension

from petsctorch.claw.fileio import metadata
from petsctorch.claw.fileio.frame import Frame, reading
from petsctorch.claw.fileio.team import Header, Team, dimension
from petsctorch.claw.slabs import box_shape
from petsctorch.claw.state import State
from petsctorch.runtime.atomic import replacing

PREFIX = "fort"
MARKER = _SUMMARY = "{prefix}.t{number}"
_VALUES, _AUX, _METADATA = "{prefix}.q{number}", "{prefix}.a{number}", "{prefix}.pkl{number}"
_WHOLE_END = re.compile(r"([eE][+-]\d\d+|[A-Za-z]{3}|\s)$")


def write(team: Team, frame: Frame) -> None:
    """Write the text that serial PyClaw would."""
    first = team.states[0]
    _write_patches(team, frame.path(_VALUES), frame.main)
    if frame.with_aux:
        _write_patches(team, frame.path(_AUX), "aux")
    described = metadata.describe_frame(team.states, frame.main, frame.with_aux)
    with replacing(frame.path(_METADATA)) as partial:
        partial.write_bytes(metadata.dumps(described))
    counts = [(described[name], name) for name in ("num_eqn", "nstates", "num_aux", "num_dim")]
    # Last, since a reader takes this file as the sign that the frame is there.
    with replacing(frame.path(_SUMMARY)) as partial:
        partial.write_text(
            _real_line(first.t, "time")
            + "".join(_count_line(*count) for count in [*counts, (0, "num_ghost")])
            + f"ascii{'':18}file_format\n"
        )


def _count_line(count: int, name: str) -> str:
    return f"{count:5d}{'':18}{name}\n"


def _real_line(value: float, name: str) -> str:
    return f"{value:18.8e}{'':5}{name}\n"


def _write_patches(team: Team, path: Path, name: str) -> None:
    with replacing(path) as partial, open(partial, "w") as file:
        for state in team.states:
            patch = state.patch
            file.write(_count_line(patch.patch_index, "patch_number"))
            file.write(_count_line(patch.level, "AMR_level"))
            file.writelines(_count_line(d.num_cells, f"m{d.name}") for d in patch.dimensions)
            file.writelines(_real_line(d.lower, f"{d.name}low") for d in patch.dimensions)
            file.writelines(_real_line(d.delta, f"d{d.name}") for d in patch.dimensions)
            file.write("\n")
            for _, slab in team.slabs_of(state, name):
                # A line for each cell, and a blank one after each row and each plane.
                layout = "%18.8e"
                for count in slab.shape[:-1]:
                    layout = layout * count + "\n"
                file.write(layout * slab.shape[-1] % tuple(slab.ravel("F").tolist()))


def stated_format(frame: Frame) -> str | None:
    """Return the format that the frame's fort.t names, since binary frames have one too."""
    with _open(frame.path(_SUMMARY)) as file:
        words = [line.split()[0] for line in file if line.strip()]
    return words[6] if len(words) > 6 else None


def read(team: Team, frame: Frame) -> None:
    """Read a frame of PyClaw's, or of Fortran Clawpack's."""
    with reading(path := frame.path(_SUMMARY)), _open(path) as file:
        t = float(_first_word(file))
        num_eqn, patches, num_aux, num_dim = (int(_first_word(file)) for _ in range(4))
        if min(num_eqn, patches, num_aux + 1) < 1 or num_dim not in (1, 2, 3):
            raise ValueError(
                f"it announces {num_eqn} equations and {num_aux} aux fields on {patches} "
                f"patches in {num_dim} dimensions"
            )
    with reading(path := frame.path(_METADATA)):
        described = metadata.loads(path.read_bytes())[0] if path.exists() else {}
    with reading(path := frame.path(_VALUES)), _open(path) as file:
        for _ in range(patches):
            index, level, dimensions = _read_patch(file, num_dim, num_eqn)
            header = Header(dimensions, t, num_eqn, num_aux, level, index, described)
            _read_values(team, team.add_state(header), "q", file)
    for path in frame.aux_paths(_AUX)[: bool(num_aux)]:
        with reading(path), _open(path) as file:
            for state in team.states:
                cells = [d.num_cells for d in _read_patch(file, num_dim, num_aux)[2]]
                if cells != state.patch.num_cells_global:
                    raise ValueError(f"it has {cells} cells, and q {state.patch.num_cells_global}")
                _read_values(team, state, "aux", file)


def _open(path: Path) -> TextIO:
    return open(path, encoding="utf-8-sig", errors="replace")


def _words(file: TextIO) -> list[str]:
    for line in file:
        # A number that was cut short would still read as one, so the last must have its exponent.
        if (words := line.split()) and (line[-1] == "\n" or _WHOLE_END.search(line)):
            return words
    raise ValueError("it ends too early")


def _first_word(file: TextIO) -> str:
    return _words(file)[0]


def _read_patch(file: TextIO, num_dim: int, values: int) -> tuple[int, int, list[Dimension]]:
    index, level, *cells = (int(_first_word(file)) for _ in range(2 + num_dim))
    if values * math.prod(cells) > os.fstat(file.fileno()).st_size:
        raise ValueError(f"it is too short for {values} values in each of {cells} cells")
    lowers, deltas = ([float(_first_word(file)) for _ in cells] for _ in range(2))
    axes = zip("xyz", lowers, deltas, cells, strict=False)
    return index, level, [dimension(name, low, low + n * step, n) for name, low, step, n in axes]


def _read_values(team: Team, state: State, name: str, file: TextIO) -> None:
    def read_slab(shape: tuple[int, ...]) -> np.ndarray:
        words: list[str] = []
        for _ in range(math.prod(shape[1:])):
            cell = _words(file)
            while len(cell) < shape[0]:  # Fortran wraps long lines.
                cell += _words(file)
            words += cell[: shape[0]]
        return np.array(words, dtype=float)

    team.fill(state, name, lambda box: read_slab(box_shape(len(state.for_reading(name)), box)))

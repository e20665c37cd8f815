"""Clawpack's text format: fort.t, fort.q and fort.a, with PyClaw's fort.pkl.

Fortran Clawpack's binary frames have the same headers, with the values of q in fort.b.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from petsctorch.claw.fileio import binary, metadata
from petsctorch.claw.fileio.frame import Frame, reading
from petsctorch.claw.fileio.lines import Lines, lines_of
from petsctorch.claw.fileio.team import Header, Team, dimension
from petsctorch.claw.slabs import Box
from petsctorch.claw.state import State, stored
from petsctorch.runtime import solo
from petsctorch.runtime.atomic import replacing

PREFIX = "fort"
MARKER = _SUMMARY = "{prefix}.t{number}"
_VALUES, _AUX, _METADATA = "{prefix}.q{number}", "{prefix}.a{number}", "{prefix}.pkl{number}"
_BINARY_VALUES = "{prefix}.b{number}"


def write(team: Team, frame: Frame) -> None:
    """Write the text that serial PyClaw would."""
    first = team.states[0]
    _write_patches(team, frame.path(_VALUES), frame.main)
    if frame.with_aux:
        _write_patches(team, frame.path(_AUX), "aux")
    described = metadata.describe_frame(team.states, frame.main, frame.with_aux)
    counts = {name: described[name] for name in ("num_eqn", "nstates", "num_aux", "num_dim")}
    if solo.current is not None:  # A serial script gets serial PyClaw's very files.
        described = metadata.as_pyclaws(described)
        if _may_hold_p(frame):
            counts["num_eqn"] = first.num_eqn
    with replacing(frame.path(_METADATA)) as partial:
        partial.write_bytes(metadata.dumps(described))
    # Last, since a reader takes this file as the sign that the frame is there.
    with replacing(frame.path(_SUMMARY)) as partial:
        partial.write_text(
            _real_line(first.t, "time")
            + "".join(_count_line(count, name) for name, count in counts.items())
            + _count_line(0, "num_ghost")
            + f"ascii{'':18}file_format\n"
        )


def _may_hold_p(frame: Frame) -> bool:
    return frame.prefix != PREFIX  # A controller writes p under a prefix of its own.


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
            for box, slab in team.slabs_of(state, name):
                layout = _layout(box, len(slab), patch.num_cells_global)
                file.write(layout % tuple(slab.ravel("F").tolist()))


def _layout(box: Box, values: int, cells: list[int]) -> str:
    """Return a line for each cell, and a blank one after each row and each plane that ends."""
    layout, has_ended = "%18.8e" * values, True
    for (start, stop), size in zip(box, cells, strict=True):
        layout = (layout + "\n" * has_ended) * (stop - start)
        has_ended = has_ended and stop == size
    return layout


@dataclass(frozen=True)
class _Summary:
    t: float
    num_eqn: int
    patches: int
    num_aux: int
    num_dim: int
    num_ghost: int
    file_format: str


def _read_summary(path: Path, file_format: str) -> _Summary:
    with lines_of(path) as lines:
        t = lines.real()
        num_eqn, patches, num_aux, num_dim = (lines.integer() for _ in range(4))
        if min(num_eqn, patches, num_aux + 1) < 1 or num_dim not in (1, 2, 3):
            raise ValueError(
                f"it announces {num_eqn} equations and {num_aux} aux fields on {patches} "
                f"patches in {num_dim} dimensions"
            )
        # Older releases of Clawpack write neither line.
        ghost, *_ = lines.next_words() or ["0"]
        file_format, *_ = lines.next_words() or [file_format]
        if not ghost.isdecimal() or file_format not in ("ascii", *binary.SCALARS):
            raise ValueError(
                f"it announces {ghost[:20]!a} ghosts in the format {file_format[:20]!a}"
            )
    return _Summary(t, num_eqn, patches, num_aux, num_dim, int(ghost), file_format)


def read(team: Team, frame: Frame, file_format: str = "ascii") -> None:
    """Read a frame of PyClaw's or Fortran Clawpack's. What fort.t says overrules `file_format`."""
    with reading(path := frame.path(_METADATA)):
        described = metadata.loads(path.read_bytes())[0] if path.exists() else {}
    summary = _read_summary(frame.path(_SUMMARY), file_format)
    if _may_hold_p(frame) and _counts_derived_values(described, summary):
        summary = replace(summary, num_eqn=described["num_eqn"])
    aux_path = next(iter(frame.aux_paths(_AUX)), None) if summary.num_aux else None
    with reading(frame.path(_SUMMARY)):
        # Each patch's header differs from this one only in its place.
        common = Header(
            [dimension("x", 0, 1, 1)],
            summary.t,
            summary.num_eqn,
            summary.num_aux,
            metadata=described,
        )
        if aux_path is None:
            common.check_unset_aux()
    read_patches = _read_text if summary.file_format == "ascii" else _read_binary
    read_patches(team, frame, summary, common, aux_path)


def _counts_derived_values(described: dict[str, Any], summary: _Summary) -> bool:
    """In serial PyClaw's frame of p, only the .pkl file has the number of values in a cell."""
    count, time = described.get("num_eqn"), described.get("t")
    is_of_this_frame = isinstance(time, float) and math.isclose(time, summary.t, rel_tol=1e-8)
    return is_of_this_frame and isinstance(count, int)


def _read_text(
    team: Team, frame: Frame, summary: _Summary, common: Header, aux_path: Path | None
) -> None:
    with lines_of(path := frame.path(_VALUES)) as lines:
        for _ in range(summary.patches):
            header = _read_patch(lines, summary.num_dim, common)
            _require_room(path, header.num_eqn, header.cells)
            if aux_path:
                _require_room(aux_path, header.num_aux, header.cells)
            _fill_from_text(team, team.add_state(header), "q", lines)
        lines.require_end()
    if aux_path:
        with lines_of(aux_path) as lines:
            for state in team.states:
                cells = list(_read_patch(lines, summary.num_dim, common).cells)
                if cells != state.patch.num_cells_global:
                    raise ValueError(f"it has {cells} cells, and q {state.patch.num_cells_global}")
                _fill_from_text(team, state, "aux", lines)
            lines.require_end()


def _require_room(path: Path, values: int, cells: tuple[int, ...]) -> None:
    # A digit and a space for each, at the least.
    if 2 * values * math.prod(cells) > path.stat().st_size:
        raise ValueError(f"{path.name} is too short for {values} values in each of {cells} cells")


def _read_patch(lines: Lines, num_dim: int, common: Header) -> Header:
    index, level, *cells = (lines.integer() for _ in range(2 + num_dim))
    lowers, deltas = ([lines.real() for _ in cells] for _ in range(2))
    axes = zip("xyz", lowers, deltas, cells, strict=False)
    dimensions = [dimension(name, low, low + n * step, n) for name, low, step, n in axes]
    return replace(common, dimensions=dimensions, level=level, patch_index=index)


def _fill_from_text(team: Team, state: State, name: str, lines: Lines) -> None:
    values = len(stored(state, name))
    team.fill(state, name, lambda box: lines.cells(math.prod(b - a for a, b in box), values))


def _read_binary(
    team: Team, frame: Frame, summary: _Summary, common: Header, aux_path: Path | None
) -> None:
    with lines_of(frame.path(_VALUES)) as lines:
        headers = [_read_patch(lines, summary.num_dim, common) for _ in range(summary.patches)]
    files = [("q", frame.path(_BINARY_VALUES), summary.num_eqn)]
    if aux_path:
        files.append(("aux", aux_path, summary.num_aux))
    binary.read(team, headers, files, summary.file_format, summary.num_ghost)
